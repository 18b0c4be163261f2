"""Parse the timestamp, camera, video and frame number in a file name."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import NamedTuple

from fire_core.data.discovery import SPLIT_WORD, Problem, get_directory_key, get_stem, split_words
from fire_core.errors import LookoutError

_DATE_PATTERN = r"(?<!\d)(20\d\d)[-_.]?(\d\d)[-_.]?(\d\d)"
_DATE = re.compile(_DATE_PATTERN + r"(?=[t _-]|\d{4,6}(?!\d)|$)", re.IGNORECASE | re.ASCII)
_DATE_AND_TIME = re.compile(
    _DATE_PATTERN + r"[-_t ]?(\d\d)[-_.:h]?(\d\d)(?:[-_.:m]?(\d\d)(?:[-_.]?(\d{3}))?)?(z(?![a-z]))?(?!\d)",
    re.IGNORECASE | re.ASCII,
)
_UNIX_TIME = re.compile(r"(?<!\d)(1\d{9})(?:\.(\d+)|(\d{3}))?(?!\d)", re.ASCII)
_IGNITION_NAME = re.compile(r"(?:.*\D)?(1\d{9})_([+-]?\d{1,9})", re.ASCII)
# A hexadecimal hash or a UUID can contain ten consecutive digits by chance.
_HASH = re.compile(
    r"(?<![0-9a-z])(?:(?=\d*[a-f])[0-9a-f]{20,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(?![0-9a-z])",
    re.IGNORECASE | re.ASCII,
)

_ROBOFLOW_SUFFIX = re.compile(r"(_(jpe?g|png|bmp|webp))?\.rf\.[0-9a-z]{20,}$")
_FRAME_NUMBER = re.compile(r"(frame|(?<![a-z])fr|(?<![a-z])(mp4|avi|mov|mkv))[ _-]*(no[ _.-]*)?\d+")
_COUNTER = re.compile(r"(.*?)(\d{1,9})(\W*)$")
_GENERIC_PREFIX = re.compile(r"(img|image|dsc|pxl|dji|photo|pic|vid|screen ?shot|snapshot|whatsapp image)?")


class Timestamp(NamedTuple):
    start_index: int  # in the parsed text
    date: str  # YYYY-MM-DD as written, or the UTC date of a Unix time
    unix_time: float | None  # None if the text has a date but no time


def parse_timestamp(text: str) -> Timestamp | None:
    """Return the first valid timestamp in `text`. A date and time is local time, unless it ends in Z."""
    text = _HASH.sub(lambda match: "#" * len(match[0]), text)
    for match in _DATE_AND_TIME.finditer(text):
        year, month, day, hour, minute, second, milliseconds, zone = match.groups("")
        with suppress(ValueError):
            time = f"{hour}:{minute}:{second or '00'}.{milliseconds or '0'}{zone.upper()}"
            parsed = datetime.fromisoformat(f"{year}-{month}-{day}T{time}")
            return Timestamp(match.start(), parsed.date().isoformat(), parsed.timestamp())
    unix_timestamp = _parse_unix_time(text)
    for match in _DATE.finditer(text):
        with suppress(ValueError):
            iso_date = date(*map(int, match.groups())).isoformat()
            return Timestamp(match.start(), iso_date, unix_timestamp.unix_time if unix_timestamp else None)
    return unix_timestamp


def parse_ignition_time(stem: str) -> float | None:
    """Return the Unix time of ignition that a name in FIgLib's form, <Unix time>_<seconds from ignition>, gives."""
    match = _IGNITION_NAME.fullmatch(stem)
    return float(match[1]) - int(match[2]) if match else None


def _parse_unix_time(text: str) -> Timestamp | None:
    if not (match := _UNIX_TIME.search(text)):
        return None
    unix_time = float(f"{match[1]}.{match[2] or match[3] or 0}")
    return Timestamp(match.start(), datetime.fromtimestamp(unix_time, UTC).date().isoformat(), unix_time)


def get_original_stem(name: str) -> str:
    """Return the stem without the suffix that Roboflow gives each copy of an image."""
    return _ROBOFLOW_SUFFIX.sub("", get_stem(name))


def get_group_keys(name: str, group_by: str | None) -> list[str]:
    """Return the group keys of the sample `name`, given its source's `group_by`. A shared key means one scene."""
    source, _, file = name.partition("/")
    stem, directory = get_original_stem(file), _get_video_directory(file)
    keys = []
    if group_by == "source":
        keys.append(f"stated:{source}")
    elif group_by == "folder":
        keys.append(f"stated:{source}/{file.rpartition('/')[0]}")
    elif group_by and (match := re.search(group_by, file)):
        keys.append(f"stated:{source}/{match.groups() or match[0]}")

    if stem != get_stem(file):
        keys.append(f"copies:{source}/{stem}")
    if frame := _FRAME_NUMBER.search(stem):
        title = " ".join(split_words(f"{stem[: frame.start()]} {stem[frame.end() :]}"))
        # A title can occur in two sources, but a name like frame_0001 is meaningful only within its source.
        keys.append(f"video:{'' if title else source}/{directory}/{title}")
    elif timestamp := parse_timestamp(stem):
        camera = " ".join(split_words(stem[: timestamp.start_index]))
        if not _GENERIC_PREFIX.fullmatch(camera):
            keys.append(f"camera:{directory}/{camera}")
        elif directory:
            keys.append(f"day:{directory}/{timestamp.date}")
    return keys


def check_group_by(names: Sequence[str], group_by: str | None) -> list[Problem]:
    """Report a `group_by` pattern that misses some of one source's sample `names`. Raise if it misses all."""
    if not (group_by and names) or group_by in ("folder", "source"):
        return []
    source = names[0].partition("/")[0]
    unmatched_paths = [path for name in names if not re.search(group_by, path := name.partition("/")[2])]
    if not unmatched_paths:
        return []
    message = (
        f"sources.{source}.group_by: '{group_by}' is read as a regular expression, and matches "
        f"{len(names) - len(unmatched_paths)} of {len(names)} files (no match in {unmatched_paths[0]})"
    )
    if len(unmatched_paths) == len(names):
        raise LookoutError(f"{message}. Set it to folder, source, or a pattern that matches the paths")
    return [Problem(f"{source}/{unmatched_paths[0]}", f"{message}; unmatched files are grouped by name and pixels")]


def parse_date(name: str) -> str | None:
    """Return the ISO date in the file's name, or else in its directories."""
    path_text = name.partition("/")[2].replace("/", " ")
    timestamp = parse_timestamp(get_original_stem(name)) or parse_timestamp(path_text)
    return timestamp.date if timestamp else None


def parse_counter(name: str) -> tuple[str, int] | None:
    """Return the series key and the number of a file in a numbered series."""
    source, _, file = name.partition("/")
    match = _COUNTER.match(get_original_stem(file))
    return (f"{source}/{_get_video_directory(file)}/{match[1]}", int(match[2])) if match else None


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a key that sorts frame_9 before frame_10, and is equal for copies of one image."""
    parts = re.split(r"(\d+)", f"{_get_video_directory(name.partition('/')[2])}/{get_original_stem(name)}")
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _get_video_directory(file: str) -> str:
    """Return the directory key without the publisher's split names, since one video often spans those splits."""
    return " ".join(word for word in get_directory_key(file) if not SPLIT_WORD.fullmatch(word))
