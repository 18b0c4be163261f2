"""Read one source: images with labels in any supported format, negatives, or footage, in a directory or an archive."""

import pkgutil
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from fire_core.data import hints
from fire_core.data.archives import open_source
from fire_core.data.class_map import ClassNames, list_class_files
from fire_core.data.clip import Clip
from fire_core.data.discovery import NO_LABEL_REASON, ORPHAN_REASON, Problem, SourceFiles, get_stem, get_suffix
from fire_core.data.filenames import parse_timestamp
from fire_core.data.footage import number_clips
from fire_core.data.formats import FORMATS, list_detected_formats
from fire_core.data.formats.annotation import Annotation, Label, LabelFinder, read_prefix
from fire_core.data.formats.directories import get_directory_tags
from fire_core.data.image_index import NOT_FOUND_SUFFIX
from fire_core.data.media import ImageFile, LabelsByImage, find_images, list_read_videos
from fire_core.data.metadata import MetadataCache
from fire_core.data.sample import Sample
from fire_core.data.sample_reader import SampleReader, fill_labelled_classes, restrict_mask_classes
from fire_core.data.sequences import Footage, Frame, build_footage
from fire_core.data.source_settings import SourceSettings
from fire_core.data.verdicts import VERDICT_SUFFIX, apply_verdicts
from fire_core.errors import LookoutError
from fire_core.logs import show_progress
from fire_core.vision.video import VIDEO_SUFFIXES

_LABEL_LIST = re.compile(rb'"(images|annotations|regions)"\s*:\s*[\[{]')


@dataclass
class SourceContents:
    samples: list[Sample]
    problems: list[Problem]
    signatures: list[bytes] = field(default_factory=list)  # one per sample
    footage: Footage | None = None  # a footage source has no samples
    unboxed: list[tuple[Sample, bytes]] = field(default_factory=list)  # positives with no box, with their signatures
    unlabelled_message: str = ""  # stands for every problem whose reason is NO_LABEL_REASON

    @property
    def image_names(self) -> list[str]:
        return (
            list(self.footage.groups)
            if self.footage
            else [sample.name for sample in (*self.samples, *(pair[0] for pair in self.unboxed))]
        )

    @property
    def clips(self) -> list[Clip]:
        return number_clips(self.footage.clips) if self.footage else []


def read_source(
    name: str,
    root: Path,
    settings: SourceSettings,
    cache_directory: Path | None = None,
    command_words: Sequence[str] = ("data", "add"),
) -> SourceContents:
    """Read the source at `root`. Unusable files are skipped and listed; an ambiguity raises LookoutError.

    Hints repeat the subcommand `command_words`.
    """
    with open_source(root) as directory:
        files = SourceFiles(directory, settings.follow_links)
        names = ClassNames(
            name, files, settings.classes, settings.class_map, settings.format_command(root, command_words)
        )
        labels, problems = _find_labels(files, names, settings)
        # A label file that is unreadable or ambiguous may hold the boxes of the images that seem to have none.
        unread = next((p for p in problems if not p.reason.endswith((ORPHAN_REASON, NOT_FOUND_SUFFIX))), None)
        if settings.backgrounds and unread:
            raise LookoutError(f"{name}/{unread.file}: {unread.reason}. Until it is read, backgrounds are not safe")
        backgrounds = [] if unread else _find_backgrounds(names, labels)
        if settings.backgrounds:
            labels |= {image: [Label(image, image, lambda _: Annotation([]))] for image in backgrounds}
        image_files = []
        for item in find_images(files, labels, settings, cache_directory):
            if isinstance(item, Problem):
                problems.append(item)
            elif problem := _check_negative(item, names, settings):
                problems.append(problem)
            else:
                image_files.append(item)
        _check_usable(names, root, image_files, problems, settings)
        if not labels:
            problems += [
                Problem(file, "is not read, and may hold labels") for file in hints.find_possible_label_files(files)
            ]
        has_backgrounds = bool(backgrounds) and not settings.backgrounds
        contents = _read_samples(name, names, image_files, settings, cache_directory, has_backgrounds, unread)
        contents.problems = [
            Problem(f"{name}/{problem.file}", problem.reason) for problem in problems + contents.problems
        ]
        return _convert_to_footage(name, files, contents, image_files, settings) if settings.footage else contents


def _read_samples(
    name: str,
    names: ClassNames,
    image_files: list[ImageFile],
    settings: SourceSettings,
    cache_directory: Path | None,
    has_backgrounds: bool,
    unread: Problem | None,
) -> SourceContents:
    """Return the samples of `image_files`. The paths of the problems lack the source's name.

    For hints: `has_backgrounds` says that --backgrounds would add images, and `unread` is an unreadable label file.
    """
    contents = SourceContents([], [])
    with closing(MetadataCache(cache_directory)) as metadata_cache:
        reader = SampleReader(name, names.files.root, settings, names, metadata_cache)
        for result in show_progress(reader.read_samples(image_files), f"Reading {name}", len(image_files)):
            if isinstance(result, Problem):
                contents.problems.append(result)
            elif result[0].unboxed:
                contents.unboxed.append(result)
            else:
                contents.samples.append(result[0])
                contents.signatures.append(result[1])
    if reader.unknown_names:
        raise LookoutError(
            f"{name}/{min(reader.unknown_names.values())}: {names.describe_unknown(reader.unknown_names)}"
        )
    if unlabelled := [problem.file for problem in contents.problems if problem.reason == NO_LABEL_REASON]:
        contents.unlabelled_message = hints.describe_unlabelled(unlabelled, names, has_backgrounds)
    _check_unusable_fraction(reader, len(image_files), contents, has_backgrounds, unread)
    contents.samples = restrict_mask_classes(fill_labelled_classes(contents.samples, reader))
    return contents


def list_source_files(root: Path, settings: SourceSettings, excluded_directories: Iterable[Path] = ()) -> list[str]:
    """Return the sorted relative paths of the media, label and class-name files that `read_source` reads.

    A copy of these files yields the same samples. No image is decoded.
    """
    files = SourceFiles(root, settings.follow_links, excluded_directories)
    labels, problems = _find_labels(files, ClassNames(root.name, files, settings.classes, settings.class_map), settings)
    label_files = {label.file for image_labels in labels.values() for label in image_labels}
    # In a copy, a malformed label file must be reported as such. Other JSON files may be private.
    label_files |= {
        file
        for file in {problem.file for problem in problems} - label_files - {problem.file for problem in files.problems}
        if get_suffix(file) == ".parquet"
        or (get_suffix(file) == ".json" and _LABEL_LIST.search(read_prefix(root / file)))
    }
    label_files.update(files.list_by_suffix(VERDICT_SUFFIX) if settings.footage else ())
    return sorted({*files.images, *list_read_videos(files, labels, settings), *label_files, *list_class_files(files)})


def _convert_to_footage(
    name: str, files: SourceFiles, contents: SourceContents, image_files: list[ImageFile], settings: SourceSettings
) -> SourceContents:
    """Return `contents` with clips in place of its samples."""
    unread_files = {f"{name}/{image_file.file}": image_file for image_file in image_files}
    frames = []
    for sample, signature in zip(contents.samples, contents.signatures, strict=True):
        image_file = unread_files.pop(sample.name)
        labelled = sample.labelled if image_file.labels else ()
        frames.append(Frame(replace(sample, labelled=labelled), signature, image_file.is_video_frame))
    suspect_recordings = {posixpath.dirname(path) for path, image_file in unread_files.items() if image_file.labels}
    footage = build_footage(apply_verdicts(frames, name, files), settings.negatives, suspect_recordings)
    if not footage.clips:
        problem = footage.problems[0]
        raise LookoutError(f"{name}: has no clip of two or more timed frames ({problem.file}: {problem.reason})")
    return SourceContents([], contents.problems + footage.problems, footage=footage)


def _find_labels(
    files: SourceFiles, names: ClassNames, settings: SourceSettings
) -> tuple[LabelsByImage, list[Problem]]:
    """Return each image's labels in the order of FORMATS, and the problems of discovery."""
    labels: LabelsByImage = defaultdict(list)
    problems = list(files.problems)
    for format_name in [settings.format] if settings.format else list_detected_formats():
        find_labels: LabelFinder = pkgutil.resolve_name(FORMATS[format_name])
        for label in find_labels(files, names):
            if isinstance(label, Problem):
                problems.append(label)
            else:
                labels[label.image].append(label)
    return dict(labels), list(dict.fromkeys(problems))  # every JSON format reports a malformed file


def _find_backgrounds(names: ClassNames, labels: LabelsByImage) -> list[str]:
    """Return the images with no label that are beside labelled ones, or in a directory that is named for negatives."""
    if not labels:
        return []
    labelled_directories = set(map(posixpath.dirname, labels))
    unlabelled = [image for image in names.files.images if image not in labels]
    common_path = posixpath.commonpath(names.files.images or [""])  # an archive's top directory may be named fire
    directories = {
        directory
        for directory in set(map(posixpath.dirname, unlabelled))
        if not names.get_covered_classes(tags := get_directory_tags(directory.removeprefix(common_path), names))
        and (directory in labelled_directories or any(map(names.is_ignored, tags)))
    }
    return [image for image in unlabelled if posixpath.dirname(image) in directories]


def _check_negative(image_file: ImageFile, names: ClassNames, settings: SourceSettings) -> Problem | None:
    """Return a problem if `negatives` would make an image in a directory such as fire/ into background."""
    if not settings.negatives or settings.footage or image_file.labels:
        return None
    file = posixpath.dirname(image_file.file) if image_file.is_video_frame else image_file.file
    if not names.get_covered_classes(tags := get_directory_tags(posixpath.dirname(file), names)):
        return None
    return Problem(
        image_file.file, f"is in a directory named for {' and '.join(tags)}, so it is not taken as a negative"
    )


def _check_usable(
    names: ClassNames, origin: Path, image_files: list[ImageFile], problems: list[Problem], settings: SourceSettings
) -> None:
    """Raise LookoutError if the source has no media, or no labels although it is not a source of negatives."""
    files = names.files
    videos = set() if settings.negatives or settings.footage else set(files.list_by_suffix(*VIDEO_SUFFIXES))
    cause = next((f" ({problem.file}: {problem.reason})" for problem in problems if problem.file not in videos), "")
    if not image_files and not videos:
        raise LookoutError(f"{origin}: no images found{cause}{hints.describe_missing_images(files, origin)}")
    if settings.negatives or settings.footage or any(image_file.labels for image_file in image_files):
        return
    if files.problems:  # the labels may be among the excluded files
        raise LookoutError(f"{origin}: no labels found{cause}")
    raise LookoutError(
        f"{origin}: no labels found{cause}: {hints.describe_missing_labels(names, origin, settings.format)}"
    )


def _check_unusable_fraction(
    reader: SampleReader, image_count: int, contents: SourceContents, has_backgrounds: bool, unread: Problem | None
) -> None:
    has_samples = bool(contents.samples or contents.unboxed)
    unusable = [p for p in contents.problems if not has_samples or p.file not in reader.unlabelled_images]
    # In a small source, a few unusable files do not indicate a wrong format.
    if has_samples and len(unusable) <= max(reader.settings.max_unusable * image_count, min(10, image_count / 2)):
        return
    hint, command = "", reader.names.command
    if has_samples:
        if unusable[0].reason == NO_LABEL_REASON and parse_timestamp(get_stem(unusable[0].file)):
            hint += ". Timed frames of fixed cameras are read with --footage"
        if has_backgrounds:
            hint += f". If the images with no label show neither smoke nor fire: `{command} --backgrounds`"
        hint += f". Repair them, or go on without them: {command} --max-unusable 1"
    cause = f"has no label ({unread.file}: {unread.reason})" if unread and unusable[0].reason == NO_LABEL_REASON else ""
    raise LookoutError(
        f"{reader.name}: {len(unusable)} of {image_count} images are unusable, such as {unusable[0].file}: "
        f"{cause or unusable[0].reason}{hint}"
    )
