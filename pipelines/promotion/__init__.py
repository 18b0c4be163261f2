"""Choosing the champion, recording each change of champion, and pruning and restoring versions."""
