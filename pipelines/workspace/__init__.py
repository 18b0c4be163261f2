"""The directory that a command works in: its files, locks, DVC repository, disk space and child processes."""
