"""Class directories, such as fire/ and no_fire/. The name is a tag of each image, and there are no boxes."""

import posixpath
from collections.abc import Iterator
from functools import partial

from fire_core.data.class_map import ClassNames, list_negated_names
from fire_core.data.discovery import SPLIT_WORD, SourceFiles, get_directory_key
from fire_core.data.formats.annotation import Annotation, Label, Size


def find_labels(files: SourceFiles, names: ClassNames) -> Iterator[Label]:
    """Yield a label for each image in a subdirectory. The image stands for its own label file."""
    tags_by_directory = {path: get_directory_tags(path, names) for path in set(map(posixpath.dirname, files.images))}
    all_tags = {tag for tags in tags_by_directory.values() for tag in tags}
    for image in files.images:
        if tags := tags_by_directory[posixpath.dirname(image)]:
            yield Label(image, image, partial(_read_annotation, tags, all_tags))


def get_directory_tags(directory: str, names: ClassNames) -> list[str]:
    """Return the class names in the innermost part of `directory` that is not named for a split or a file type."""
    for name in reversed(directory.split("/")):
        words = [word for word in get_directory_key(name + "/") if not SPLIT_WORD.fullmatch(word) and word != "and"]
        if words:
            if names.is_known(name):
                return [name]
            if names.is_known(joined := "_".join(words)):
                return [joined]
            return words if all(names.get_covered_classes([word]) for word in words) else [name]
    return []


def _read_annotation(tags: list[str], all_tags: set[str], size_wh: Size) -> Annotation:
    # no_fire/ may show smoke, so it is a negative for fire alone.
    return Annotation([], list_negated_names(tags[0]) or all_tags, tags=tags)
