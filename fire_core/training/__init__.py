"""One trainer for every architecture, and the export of what it trained."""

import os

# By default, torch's OpenMP threads spin for milliseconds at each barrier. When another process occupies a core, they
# spin on the CPU time that the awaited thread needs. libgomp reads this once, when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
