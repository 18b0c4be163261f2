"""Find the image that a label file lists by path, in constant time even where file names repeat."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

from fire_core.data.discovery import SPLIT_WORD, Problem, fold_case, get_directory_key, get_stem, get_suffix

NOT_FOUND_SUFFIX = "is not in the source"

_Key = tuple[str, tuple[str, ...], str | None]  # a stem, the innermost directories from the inside, and a suffix or any


class ImageIndex:
    """The relative POSIX paths of images or videos, by their trailing components."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        self._directory_names: set[str] = set()
        for path in paths:
            self._by_stem[get_stem(path)].append(path)
            self._directory_names.update(_list_directories(path)[:1])
        # The rest is built on demand, for the stems that repeat.
        self._groups: dict[_Key, list[str]] = {}
        self._by_folded_path: dict[str, list[str]] = defaultdict(list)
        self._by_word: dict[_Key, dict[str, list[str]]] = {}
        self._ranked: dict[tuple[_Key, frozenset[str]], list[str]] = {}

    def __contains__(self, stem: str) -> bool:
        return stem in self._by_stem

    def find_matches(self, listed_path: str, label_file: str = "", stem: str | None = None) -> list[str]:
        """Return the best matches of `listed_path`: by its directories, its suffix, then the path of `label_file`."""
        listed_path = re.sub(r"[\\/]+", "/", listed_path.strip())
        stem = stem or get_stem(listed_path)
        candidates, directories = self._by_stem.get(stem, []), _list_directories(listed_path)
        if len(candidates) > 1:
            self._index_stem(stem)
            relative_path = fold_case(posixpath.normpath(posixpath.join(posixpath.dirname(label_file), listed_path)))
            if label_file and relative_path in self._by_folded_path:
                return self._by_folded_path[relative_path]
            keys = (
                (stem, directories[:length], suffix)
                for length in range(len(directories), -1, -1)
                for suffix in (get_suffix(listed_path), None)
            )
            candidates = self._rank_by_label_file(next(key for key in keys if key in self._groups), label_file)
        # Cameras share file names, so the label of a deleted frame must not match another directory's frame.
        if candidates and directories and _list_directories(candidates[0])[:1] != directories[:1]:
            words = get_directory_key(directories[0] + "/")
            if directories[0] in self._directory_names and not all(map(SPLIT_WORD.fullmatch, words)):
                return []
        return candidates

    def find_image(self, listed_path: str, label_file: str) -> str | Problem:
        """Return the only match of `listed_path`, or a problem of `label_file`."""
        matches = self.find_matches(listed_path, label_file)
        if len(matches) == 1:
            return matches[0]
        reason = f"could be {matches[0]} or {matches[1]}" if matches else NOT_FOUND_SUFFIX
        return Problem(label_file, f"lists {listed_path}, which {reason}")

    def _index_stem(self, stem: str) -> None:
        if (stem, (), None) in self._groups:
            return
        for path in self._by_stem[stem]:
            self._by_folded_path[fold_case(path)].append(path)
            directories = _list_directories(path)
            for length in range(len(directories) + 1):
                for suffix in get_suffix(path), None:
                    self._groups.setdefault((stem, directories[:length], suffix), []).append(path)

    def _rank_by_label_file(self, key: _Key, label_file: str) -> list[str]:
        """Return the paths of the group `key` whose directories share most words with `label_file`, and add fewest."""
        paths = self._groups[key]
        if len(paths) == 1 or not label_file:
            return paths
        if key not in self._by_word:
            self._by_word[key] = defaultdict(list)
            for path in paths:
                for word in set(get_directory_key(path)):
                    self._by_word[key][word].append(path)
        by_word = self._by_word[key]
        hints = frozenset(filter(by_word.__contains__, get_directory_key(posixpath.splitext(label_file)[0] + "/")))
        if (key, hints) not in self._ranked:
            if hints:  # only the rarest words are searched, or each clip's label file would scan every clip
                min_count = min(len(by_word[word]) for word in hints)
                paths = sorted({path for word in hints if len(by_word[word]) == min_count for path in by_word[word]})
            scores = [(len(words & hints), -len(words - hints)) for words in map(set, map(get_directory_key, paths))]
            best_score = max(scores)
            self._ranked[key, hints] = [path for path, score in zip(paths, scores, strict=True) if score == best_score]
        return self._ranked[key, hints]


def _list_directories(path: str) -> tuple[str, ...]:
    """Return the case-folded directories of `path`, the innermost first."""
    return tuple(fold_case(path).split("/")[-2::-1])
