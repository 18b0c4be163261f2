"""Map a source's class ids and names to smoke and fire. An unknown name is an error, never a guess."""

import re
import shlex
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

from fire_core.data.discovery import Problem, SourceFiles, fold_case, get_suffix, split_words
from fire_core.documents import MAX_LABEL_BYTES, MAX_SETTINGS_BYTES, DocumentError, read_limited, read_text, read_yaml
from fire_core.errors import LookoutError
from fire_core.vision.detections import CLASS_NAMES

IGNORE = "ignore"
MAP_TARGETS = (*CLASS_NAMES, IGNORE)
# A hint never proposes a target: a wrong one, pasted unread, would corrupt the labels.
_PLACEHOLDER = "CLASS"
_PLACEHOLDER_HELP = f"Replace each {_PLACEHOLDER} with smoke, fire, or {IGNORE} if it is neither, and run"
_NEGATED_NAME = re.compile(r"(?:non|not|no|without)(fire|smoke|flame)s?")
_SYNONYMS = {
    "smoke": "smoke smokes smoky plume smokeplume nightsmoke whitesmoke blacksmoke greysmoke graysmoke wildfiresmoke "
    "humo fumée fumee fumaça fumaca fumo rauch 烟 烟雾",
    "fire": "fire fires flame flames blaze wildfire forestfire nightfire fuego feu fogo fuoco feuer 火 火焰",
    IGNORE: "ignore background backgrounds negative negatives",
}
_NAME_FILES = ("classes.txt", "class_names.txt", "labels.txt", "_classes.csv")


@lru_cache(maxsize=4096)
def normalise_name(name: str) -> str:
    """Return `name` without letter case, spaces and punctuation. A name with nothing else is kept."""
    return "".join(split_words(unicodedata.normalize("NFKC", name))) or name


def list_negated_names(name: str) -> list[str]:
    """Return the class names that `name` denies, as in no_fire or NoFireNoSmoke; none if it is any other name."""
    text = normalise_name(name)
    return [] if _NEGATED_NAME.sub("", text) else _NEGATED_NAME.findall(text)


class ClassNames:
    """The class names of one source."""

    def __init__(
        self,
        source: str,
        files: SourceFiles,
        user_names: Sequence[str] | None,
        class_map: Mapping[str, str],
        command: str | None = None,
    ) -> None:
        """`command` is the command line that reads the source, to which a hint appends its options."""
        if _PLACEHOLDER in (user_names or ()):
            raise LookoutError(f"--classes: replace each {_PLACEHOLDER} with smoke, fire or {IGNORE}")
        self._source, self.files, self._user_names = source, files, user_names
        self.command = command or shlex.join(["lookout", "data", "add", str(files.root)])
        self._class_map = {normalise_name(name): target for name, target in class_map.items()}
        synonyms = {word: target for target, words in _SYNONYMS.items() for word in words.split()}
        self._targets = synonyms | self._class_map

    def is_known(self, name: str) -> bool:
        """Return whether `name` maps to smoke, fire or ignore."""
        return self._get_target(name) in MAP_TARGETS

    def is_ignored(self, name: str) -> bool:
        """Return whether `name` maps to ignore."""
        return self._get_target(name) == IGNORE

    def get_class_id(self, name: str) -> int | None:
        """Return the index into CLASS_NAMES of a known `name`, or None for a class to ignore."""
        target = self._get_target(name)
        return None if target == IGNORE else CLASS_NAMES.index(target)

    def get_covered_classes(self, names: Iterable[str]) -> tuple[int, ...]:
        """Return the ids of the classes that `names` map to."""
        targets = set(map(self._get_target, names))
        return tuple(index for index, name in enumerate(CLASS_NAMES) if name in targets)

    def get_name(self, source_id: int) -> str:
        """Return the name of class id `source_id`. An id with no name is called by its digits, which --map accepts."""
        return self.by_id_with_mapped.get(source_id, str(source_id))

    def describe_unknown(self, unknown_names: Collection[str]) -> str:
        """Return a message that lists `unknown_names` and the --map options for them, with a placeholder as target."""
        distinct = {normalise_name(name): name for name in sorted(unknown_names, reverse=True)}
        sorted_names = sorted(distinct.values(), key=lambda name: (len(name) * name.isdecimal(), fold_case(name)))
        options = shlex.join(
            word for name in sorted_names for word in ("--map", f"{_blank_unprintable(name)}={_PLACEHOLDER}")
        )
        if all(name.isdecimal() for name in sorted_names):
            subject = (
                f"class id {sorted_names[0]} has"
                if len(sorted_names) == 1
                else f"class ids {', '.join(sorted_names)} have"
            )
            problem = f"{subject} no name"
            if not self._user_names and sorted_names == [str(source_id) for source_id in range(len(sorted_names))]:
                options = f"--classes {','.join([_PLACEHOLDER] * len(sorted_names))}"
        else:
            problem = f"unknown class{'es' * (len(sorted_names) > 1)} {', '.join(map(repr, sorted_names))}"
        return f"{problem}. {_PLACEHOLDER_HELP}: {self.command} {options}"

    def create_mask_error(self, values: Sequence[int], file: str, name_count: int) -> LookoutError:
        """Return the error for mask `values` with no name, which a list of `name_count` names would fix."""
        subject = f"value {values[0]} has" if len(values) == 1 else f"values {', '.join(map(str, values))} have"
        name_list = f" (the names are {', '.join(self.by_id.values())})" if self.by_id else ""
        return LookoutError(
            f"{self._source}/{file}: mask {subject} no name{name_list}. A binary mask takes one name, and an index "
            f"mask one for each value from 1. {_PLACEHOLDER_HELP}: {self.command} "
            f"--classes {','.join([_PLACEHOLDER] * name_count)}"
        )

    @cached_property
    def by_id(self) -> dict[int, str]:
        """Names for formats that store ids: those in the source's files, completed by the user's."""
        file, source_names = self._read_source_names()
        return self._override_names(
            source_names, dict(enumerate(self._user_names or ())), f"{self._source}/{file}", "--classes"
        )

    @cached_property
    def by_id_with_mapped(self) -> dict[int, str]:
        """`by_id`, completed by the ids in the class map. Digits that are a class's name are not an id."""
        names = set(map(normalise_name, self.by_id.values()))
        mapped = {int(key): key for key in self._class_map if re.fullmatch(r"\d{1,9}", key) and key not in names}
        return self._override_names(self.by_id, mapped, f"{self._source}: the list of names", "--map")

    def complete_names(self, file_names: dict[int, str], file: str) -> dict[int, str]:
        """Return the names by id that the label `file` itself has, completed by `by_id_with_mapped`."""
        mapped = {
            key: name
            for key, name in self.by_id_with_mapped.items()
            if not (name.isdecimal() and name in file_names.values())
        }
        return self._override_names(file_names, mapped, f"{self._source}/{file}", "--classes")

    @cached_property
    def source_classes(self) -> tuple[int, ...]:
        """The classes in the source's own list of names; none if that is unreadable."""
        try:
            return self.get_covered_classes(self._read_source_names()[1].values())
        except LookoutError:  # an error only for the formats that store ids
            return ()

    def _override_names(
        self, names: dict[int, str], overrides: dict[int, str], origin: str, option: str
    ) -> dict[int, str]:
        """Return `names` updated with `overrides`, which must not contradict a known name."""
        for source_id in sorted(overrides.keys() & names.keys()):
            if self.is_known(names[source_id]) and self._get_target(names[source_id]) != self._get_target(
                overrides[source_id]
            ):
                raise LookoutError(
                    f"{origin} says that id {source_id} is {names[source_id]}, and {option} that it is "
                    f"{self._get_target(overrides[source_id])}. Leave out {option}, or correct the names"
                )
        return names | overrides

    def _read_source_names(self) -> tuple[str, dict[int, str]]:
        selected: tuple[str, dict[int, str]] = "", {}
        for file in _find_name_files(self.files):
            try:
                names = _parse_names(self.files.root / file)
            except (DocumentError, ValueError, TypeError) as error:
                reason = Problem.from_error(file, error).reason
                raise LookoutError(f"{self._source}/{file}: cannot read the class names: {reason}") from error
            if not selected[1]:
                selected = file, names
            elif any(
                self._get_target(names[key]) != self._get_target(selected[1][key]) for key in names.keys() & selected[1]
            ):
                raise LookoutError(
                    f"{self._source}: {selected[0]} and {file} name the class ids differently. Remove the wrong one, "
                    "or add each directory as a separate source"
                )
        return selected

    def _get_target(self, name: str) -> str:
        key = normalise_name(name)
        return self._targets.get(key) or (IGNORE if list_negated_names(key) else key)


def _blank_unprintable(name: str) -> str:
    """Return a name that normalises as `name` does, and that survives being printed and pasted."""
    return "".join(character if character.isprintable() else " " for character in name)


def _find_name_files(files: SourceFiles) -> list[str]:
    return files.list_by_suffix(".yaml", ".yml", ".names", ".labels") + files.list_by_name(*_NAME_FILES)


def list_class_files(files: SourceFiles) -> list[str]:
    """Return the files that name classes or describe the labels' layout, without other tools' YAML settings."""

    def is_class_file(file: str) -> bool:
        if get_suffix(file) not in (".yaml", ".yml"):
            return True
        try:
            content = read_limited(files.root / file, MAX_SETTINGS_BYTES)
            return b"kpt_shape" in content.lower() or bool(_parse_names(files.root / file))
        except (DocumentError, ValueError, TypeError):  # a malformed list of names must be reported in a copy too
            return _has_names_key(files.root / file)

    return [*filter(is_class_file, _find_name_files(files)), *files.list_by_name("labelmap.txt")]


def _has_names_key(path: Path) -> bool:
    """Return whether the YAML file has a `names` key. Another tool's may be large, or have tags of its own."""
    with suppress(OSError), path.open("rb") as file:
        return re.search(rb"(?i)\bnames['\" \t]*:", file.read(MAX_SETTINGS_BYTES).replace(b"\0", b"")) is not None
    return True  # reading it reports the error


def _parse_names(path: Path) -> dict[int, str]:
    if get_suffix(path.name) == ".csv":  # Roboflow's mask values, of which 0 is background and 1 the first name
        lines = read_text(path, MAX_LABEL_BYTES).splitlines()  # its classification export has this name too
        rows = (re.match(r'[ "]*([1-9]\d*)"?[,;\t]([^,;\t]+)', line) for line in lines)
        return {int(row[1]) - 1: row[2].strip(' "') for row in rows if row}
    if get_suffix(path.name) not in (".yaml", ".yml"):
        lines = [line.strip(" \t,;") for line in read_text(path, MAX_SETTINGS_BYTES).splitlines()]
        lines = [line for line in lines if line and not line.startswith("#")]
        # Splitting a name such as "smoke, white" in a list of lines would shift every later id.
        words = re.split("[,;]", lines[0]) if len(lines) == 1 else lines
        names = [word.strip() for word in words if word.strip() not in ("", "__ignore__")]  # LabelMe's id -1
        return dict(enumerate(names))
    if not _has_names_key(path):
        return {}
    document = read_yaml(path)
    entries = (
        {fold_case(str(key)): value for key, value in document.items()}.get("names")
        if isinstance(document, dict)
        else None
    )
    if isinstance(entries, dict):
        return {int(source_id): str(name) for source_id, name in sorted(entries.items(), key=lambda item: int(item[0]))}
    if isinstance(entries, list | None):
        return dict(enumerate(map(str, entries or ())))
    raise ValueError("`names` must be a list, such as [smoke, fire]")
