"""List the files of a source, and pair label files with images."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fire_core.documents import DocumentError, read_json
from fire_core.vision.images import IMAGE_SUFFIXES, walk_files
from fire_core.vision.video import VIDEO_SUFFIXES

if TYPE_CHECKING:
    from fire_core.data.image_index import ImageIndex

NO_LABEL_REASON = "has no label; if it shows neither smoke nor fire, give it an empty one"
ORPHAN_REASON = "no image has its name"
SPLIT_WORD = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?)\d*")

# Words that give a directory's file type, and so differ between the paths of an image and its label.
_IMAGE_WORD = re.compile(r"(jpeg)?images?|imgs?")
_LABEL_WORD = re.compile(r"labels?|annotations?|anns?|xmls?|txts?|jsons?")
_MASK_WORD = re.compile(r"masks?|segmentation(class|object)(png)?|gt|groundtruth")
_ROLE_WORD = re.compile("|".join(word.pattern for word in (_IMAGE_WORD, _LABEL_WORD, _MASK_WORD)))
# LabelMe's converters put a copy of each image, with its labels drawn on it, in such a directory.
_PREVIEW = re.compile(r"(^|/)(Annotations|SegmentationClass|SegmentationObject)?Visualization/")
_MASK_SUFFIX = re.compile(r"[_.-](mask|gt)$")
_NOT_A_LABEL = re.compile(r"(readme|licen[cs]e).*|notes|classes|class_names|labels|train|val|valid|trainval|test")


@dataclass(frozen=True)
class Problem:
    file: str
    reason: str

    @classmethod
    def from_error(cls, file: str, error: Exception, path_in_message: object = None) -> "Problem":
        """Create a problem from `error`, whose message may start with `path_in_message` (by default, `file`)."""
        if isinstance(error, DocumentError):
            return cls(file, error.reason)
        return cls(file, getattr(error, "strerror", None) or str(error).removeprefix(f"{path_in_message or file}: "))


def fold_case(text: str) -> str:
    """Normalise letter case and Unicode composition, which macOS changes."""
    return unicodedata.normalize("NFC", text).casefold()


def split_words(text: str) -> list[str]:
    """Return the case-folded runs of letters and digits in `text`."""
    return re.findall(r"[^\W_]+", fold_case(text))


def get_stem(file: str) -> str:
    """Return the case-folded file name without its suffix."""
    return fold_case(posixpath.splitext(posixpath.basename(file))[0])


def get_suffix(file: str) -> str:
    """Return the suffix in lower case, with its dot."""
    return posixpath.splitext(file)[1].lower()


def get_directory_key(file: str) -> tuple[str, ...]:
    """Return the directory words that an image shares with its label: `images/train/a.jpg` gives ("train",)."""
    return _split_directory(file.rpartition("/")[0])


@lru_cache(maxsize=4096)
def _split_directory(directory: str) -> tuple[str, ...]:
    return tuple(word for word in split_words(directory) if not _ROLE_WORD.fullmatch(word))


@lru_cache(maxsize=4096)
def _is_mask_directory(directory: str, suffix: str) -> bool:
    """Return whether the innermost directory that is named for images or masks is named for masks."""
    for name in reversed(directory.split("/")):
        words = split_words(name)
        if any(map(_IMAGE_WORD.fullmatch, words)) and not any(map(_MASK_WORD.fullmatch, words)):
            return False
        if any(map(_MASK_WORD.fullmatch, words)) or (suffix == ".png" and _LABEL_WORD.fullmatch(fold_case(name))):
            return True
    return False


def get_mask_stem(file: str) -> str:
    """Return the stem of the image that the mask `file` belongs to."""
    return _MASK_SUFFIX.sub("", get_stem(file))


def _escape_undecodable(file: str) -> str:
    return os.fsencode(file).decode(errors="backslashreplace")


class SourceFiles:
    """The readable files of a source, as POSIX paths relative to `root`. `problems` lists the excluded ones."""

    def __init__(self, root: Path, follow_links: bool = False, excluded_directories: Iterable[Path] = ()) -> None:
        """`follow_links` admits links that leave `root`. No link is followed into one of `excluded_directories`."""
        self.root, self.follow_links = root, follow_links
        self.problems: list[Problem] = []
        self._resolved_root = root.resolve()
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        for file in walk_files(root, excluded_directories, self._accept_link):
            if (escaped := _escape_undecodable(file)) == file:
                self._by_suffix[get_suffix(file)].append(file)
            else:  # manifests, reports and DVC's index store names as UTF-8
                self.problems.append(Problem(escaped, "the path is not valid UTF-8; rename it"))
        self.problems.sort(key=lambda problem: problem.file)
        candidates = [file for file in self.list_by_suffix(*IMAGE_SUFFIXES) if not _PREVIEW.search(file)]
        masks = {file for file in candidates if _is_mask_directory(file.rpartition("/")[0], get_suffix(file))}
        stems = {file: get_stem(file) for file in candidates}
        all_stems = set(stems.values())
        masks |= {
            file for file, stem in stems.items() if _MASK_SUFFIX.search(stem) and get_mask_stem(file) in all_stems
        }
        self.masks = sorted(masks)
        self.images = [file for file in candidates if file not in masks]
        self.images_by_stem: dict[str, list[str]] = defaultdict(list)
        for image in self.images:
            self.images_by_stem[stems[image]].append(image)

    @cached_property
    def index(self) -> "ImageIndex":
        """The images and videos, for formats that list them by path."""
        from fire_core.data.image_index import ImageIndex

        return ImageIndex([*self.images, *self.list_by_suffix(*VIDEO_SUFFIXES)])

    @cached_property
    def json_documents(self) -> dict[str, Any]:
        """The content, or else a Problem, of each JSON file that is not named for an image. Formats share it."""
        documents = {}
        for file in self.list_by_suffix(".json"):
            if get_stem(file) not in self.images_by_stem:
                try:
                    documents[file] = read_json(self.root / file)
                except DocumentError as error:
                    documents[file] = Problem.from_error(file, error)
        return documents

    def _accept_link(self, link: str) -> bool:
        """Return whether to follow the symbolic link at `link`, and record a problem if not."""
        try:
            target = (self.root / link).resolve(strict=True)
        except (OSError, RuntimeError):  # Python 3.12 raises RuntimeError for a loop
            reason = "a symbolic link that is broken or forms a loop"
        else:
            if self.follow_links or target.is_relative_to(self._resolved_root):
                return True
            reason = "a symbolic link that leaves the source; --follow-links reads and copies its target"
        self.problems.append(Problem(_escape_undecodable(link), reason))
        return False

    def list_by_suffix(self, *suffixes: str) -> list[str]:
        """Return the sorted files that have one of the lower-case `suffixes`."""
        return sorted(file for suffix in suffixes for file in self._by_suffix.get(suffix, ()))

    def list_by_name(self, *names: str) -> list[str]:
        """Return the files whose case-folded name is in `names`."""
        return [
            file
            for file in self.list_by_suffix(*set(map(get_suffix, names)))
            if fold_case(posixpath.basename(file)) in names
        ]

    def pair_labels(
        self, label_files: Iterable[str], get_label_stem: Callable[[str], str] = get_stem
    ) -> tuple[list[tuple[str, str]], list[Problem]]:
        """Return (image, label file) pairs, and a problem for each label file with no image or several."""
        label_files = list(label_files)
        if not label_files:
            return [], []
        images_by_key = defaultdict(list)
        for image in self.images:
            images_by_key[get_directory_key(image), get_stem(image)].append(image)
        directory_keys = {directory_key for directory_key, _ in images_by_key}

        pairs, problems, orphans = [], [], []
        for file in label_files:
            directory_key, name = get_directory_key(file), get_label_stem(file)
            # In a directory that mirrors no image directory, such as annotations/VOC/, labels match by stem alone.
            images = (
                images_by_key.get((directory_key, name), [])
                if directory_key in directory_keys
                else self.images_by_stem.get(name, [])
            )
            if len(images) == 1:
                pairs.append((images[0], file))
            elif images:
                problems.append(Problem(file, f"could be the label of {images[0]} or of {images[1]}"))
            elif not _NOT_A_LABEL.fullmatch(name):
                orphans.append(file)
        label_directories = {posixpath.dirname(file) for _, file in pairs}
        problems += [
            Problem(orphan, ORPHAN_REASON) for orphan in orphans if posixpath.dirname(orphan) in label_directories
        ]
        return pairs, problems
