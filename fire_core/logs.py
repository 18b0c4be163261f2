"""Log messages and progress bars on stderr, and the escaping of text for a terminal."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

LOGGER = logging.getLogger("fire_core")  # receives each message at level INFO, which is not shown by default

# Control characters, line separators, bidirectional overrides, and surrogates (the bytes of a non-UTF-8 file name).
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class _LogConsole(Console):
    def on_broken_pipe(self) -> None:
        """Discard further messages. Rich's default also closes stdout and exits."""
        self.quiet = True


console = _LogConsole(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def escape_text(text: str) -> str:
    """Return `text` as one line of valid Unicode, with a backslash escape for each unprintable character."""
    return _UNPRINTABLE.sub(_escape_character, text)


def _escape_character(match: re.Match[str]) -> str:
    code_point = ord(match[0])
    if 0xDC80 <= code_point <= 0xDCFF:  # os.fsdecode's representation of an undecodable byte
        return f"\\x{code_point - 0xDC00:02x}"
    return match[0].encode("unicode_escape").decode()


def log_message(message: str) -> None:
    """Log `message` to stderr as one escaped line. A write error is ignored, so logging cannot stop the caller."""
    LOGGER.info(line := escape_text(message))
    with suppress(OSError):
        console.print(line)


def show_progress[Item](items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items` under a transient progress bar, which is drawn on a terminal only."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),  # on a terminal, stdout must be printed above the bar
    ) as progress:
        yield from progress.track(items, total=total, description=escape_text(description))
