"""Bundles, the code that runs them, and their stored predictions."""
