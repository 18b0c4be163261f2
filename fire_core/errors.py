"""Exceptions whose messages are written for users."""


class LookoutError(Exception):
    """A bad path, file or setting. The message is one line that names it; the CLI prints it with no traceback."""


class BackboneUnavailableError(LookoutError):
    """Pretrained weights could not be downloaded. Models that need none can still train."""
