"""Read another tool's detections, in COCO's results format."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, FiniteFloat, TypeAdapter, ValidationError

from fire_core.data.class_map import ClassNames
from fire_core.data.discovery import SourceFiles, fold_case, get_stem
from fire_core.data.export import get_exported_stem
from fire_core.data.formats.coco import find_coco_files
from fire_core.data.image_index import ImageIndex
from fire_core.data.labels import MAX_FRACTION
from fire_core.data.sample import Sample
from fire_core.documents import read_json
from fire_core.errors import LookoutError
from fire_core.logs import log_message
from fire_core.vision.detections import CLASS_NAMES, Detections

ImageId = Annotated[str, BeforeValidator(lambda number: str(int(number) if isinstance(number, float) else number))]

_SPLIT_NAME = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
_MIN_UNPREDICTED_IMAGES = 10  # a model that was run on this many images with objects detects something


class _Result(BaseModel):
    image_id: ImageId
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    score: FiniteFloat


class _Image(BaseModel):
    id: ImageId
    file_name: str


class _Category(BaseModel):
    id: int
    name: str


class _Annotations(BaseModel):
    images: list[_Image]
    categories: list[_Category]


def read_coco_results(
    path: Path, samples: Sequence[Sample], annotations: Path | None, names: ClassNames
) -> list[Detections]:
    """Return the detections of each sample.

    Ids are those of `annotations`, or else of the data set's own COCO files. Without any, an `image_id` is a file's
    name or stem, and a `category_id` counts through `names` (by default smoke, fire) from 0 or from 1, whichever the
    ids themselves show.
    """
    results = _parse_json_file(path, list[_Result])
    _check_pixel_units(results, path)
    used_ids = {result.category_id for result in results}
    coco_files = [annotations] if annotations else find_coco_files(names.files)
    documents = {file: _parse_json_file(file, _Annotations) for file in coco_files}
    if documents:
        categories = _merge_categories(documents, used_ids, names)
    else:
        categories = _infer_category_ids(used_ids, names.by_id_with_mapped or dict(enumerate(CLASS_NAMES)), path)
    if missing_ids := used_ids - categories.keys():
        raise LookoutError(f"{path}: category_id {min(missing_ids)} is none of {categories}")
    if unknown_names := {categories[number] for number in used_ids if not names.is_known(categories[number])}:
        raise LookoutError(f"{path}: {names.describe_unknown(unknown_names)}")

    files: dict[str, str] = {}
    if len(documents) > 1:
        _check_image_ids(documents, {result.image_id for result in results}, path)
    elif documents:
        (annotations,) = documents
        files = {image.id: image.file_name for image in documents[annotations].images}
        # Some tools write a stem of digits as a number. Taking only some of those as ids would match the wrong images.
        if unknown_ids := {result.image_id for result in results if result.image_id.isdecimal()} - files.keys():
            log_message(
                f"{annotations} has no image id {min(unknown_ids)}, so numbers in {path.name} are read as file stems."
            )
            files = {key: file for key, file in files.items() if not key.isdecimal()}

    finder = SampleFinder(samples, names.files.images)
    skipped = set()
    rows: dict[int, list[tuple[list[float], int, float]]] = defaultdict(list)
    find_indices = cache(finder.find_indices)
    for result in results:
        file = files.get(result.image_id)
        matches = find_indices(file, annotations) if file else find_indices(result.image_id)
        if len(matches) > 1 or not (matches or file):
            reason = "fits several images" if matches else "is no image of the data set"
            raise LookoutError(f"{path}: image_id {result.image_id} {reason}; use file names, or give --annotations")
        if not matches or matches[0] is None:
            skipped.add(result.image_id)
        elif (class_id := names.get_class_id(categories[result.category_id])) is not None:
            x, y, width, height = result.bbox
            rows[matches[0]].append(([x, y, x + width, y + height], class_id, result.score))
    if skipped and not rows:
        raise LookoutError(f"{path}: none of its images is among those that are scored")
    if skipped:
        log_message(f"Detections on {len(skipped):,} images that are unlabelled or not scored are left out.")
    return [Detections.from_arrays(*zip(*rows[index], strict=True)) for index in range(len(samples))]


def select_listed_samples(samples: Sequence[Sample], annotations: Path) -> list[Sample]:
    """Return the samples that the COCO file lists, such as one split of a directory that holds several."""
    finder = SampleFinder(samples)
    images = _parse_json_file(annotations, _Annotations).images
    listed = {index for image in images for index in finder.find_indices(image.file_name, annotations)}
    return [sample for index, sample in enumerate(samples) if index in listed]


def select_predicted_splits(
    samples: Sequence[Sample], detections: Sequence[Detections], files: SourceFiles
) -> list[int]:
    """Return the indices of the samples to score: all but those of the splits that the other tool was not run on.

    A results file does not list the images with no detection. A split counts as not run if it has no detection, and
    either only one split has any or it has _MIN_UNPREDICTED_IMAGES images with objects.
    """
    splits = _find_splits(samples, files)
    predicted = {split for split, boxes in zip(splits, detections, strict=True) if len(boxes)}
    positive_counts = Counter(split for split, sample in zip(splits, samples, strict=True) if len(sample.ground_truth))
    skipped = {
        split
        for split in set(splits) - predicted
        if split and any(predicted) and (len(predicted) == 1 or positive_counts[split] >= _MIN_UNPREDICTED_IMAGES)
    }
    indices = [index for index, split in enumerate(splits) if split not in skipped]
    if skipped:
        log_message(
            f"The predictions have no detection in {' or '.join(sorted(skipped))}, so the scores are for "
            f"{' and '.join(sorted(filter(None, set(splits) - skipped)))} only. To choose the images, "
            "give a COCO file that lists them as --annotations."
        )
    return indices


def _find_splits(samples: Sequence[Sample], files: SourceFiles) -> list[str]:
    """Return each sample's split, from its directory or else from the path of its COCO file; "" if neither has one."""
    splits = [_parse_split(sample.name.partition("/")[2].rpartition("/")[0]) for sample in samples]
    if not all(splits):
        finder = SampleFinder(samples)
        for path in find_coco_files(files):
            split = _parse_split(str(path.relative_to(files.root)))
            for image in _parse_json_file(path, _Annotations).images if split else ():
                for index in finder.find_indices(image.file_name, path):
                    if index is not None:
                        splits[index] = splits[index] or split
    return splits


def _parse_split(path: str) -> str:
    match = _SPLIT_NAME.search(fold_case(path))
    return match[0] if match else ""


def _check_pixel_units(results: list[_Result], path: Path) -> None:
    if results and all(max(x + width, y + height) <= MAX_FRACTION for x, y, width, height in (r.bbox for r in results)):
        raise LookoutError(f"{path}: every bbox is in fractions of the image's size; COCO results are in pixels")


def _merge_categories(documents: Mapping[Path, _Annotations], used_ids: set[int], names: ClassNames) -> dict[int, str]:
    """Return the category names of all `documents`, which must agree on the meaning of `used_ids`."""
    first_seen: dict[int, tuple[str, Path]] = {}
    for file, document in documents.items():
        for category in document.categories:
            name, first_file = first_seen.setdefault(category.id, (category.name, file))
            is_consistent = names.get_covered_classes([name]) == names.get_covered_classes([category.name])
            if category.id in used_ids and not is_consistent:
                raise LookoutError(
                    f"category id {category.id} is {name} in {first_file} and {category.name} in {file}; give the "
                    "file whose ids the predictions use as --annotations"
                )
    return {number: name for number, (name, _) in first_seen.items()}


def _check_image_ids(documents: Mapping[Path, _Annotations], image_ids: set[str], path: Path) -> None:
    """Refuse `image_ids` that could be the ids of one of several COCO files, and would be misread as file stems."""
    candidates = []
    for file, document in documents.items():
        stems = {image.id: get_stem(image.file_name.replace("\\", "/")) for image in document.images}
        if image_ids <= stems.keys() and any(fold_case(key).lstrip("0") != stems[key].lstrip("0") for key in image_ids):
            candidates.append(str(file))
    if candidates:
        raise LookoutError(
            f"{path}: its image ids fit {' and '.join(candidates)}, and each COCO file numbers its own images; give "
            "the file whose ids the predictions use as --annotations"
        )


class SampleFinder:
    def __init__(self, samples: Sequence[Sample], images: Sequence[str] = ()) -> None:
        """`images` are all that the data set's directory holds, scored or not."""
        self._indices: dict[str, int | None] = {}
        for index, sample in enumerate(samples):
            self._indices[sample.name] = self._indices[f"{get_exported_stem(sample)}.jpg"] = index
        for image in images if samples else ():
            self._indices.setdefault(f"{samples[0].source}/{image}", None)
        self._index = ImageIndex(self._indices)
        stems = map(get_stem, self._indices)
        self._stems_by_number: dict[str, set[str]] = defaultdict(set)
        for stem in filter(str.isdecimal, stems):
            self._stems_by_number[str(int(stem))].add(stem)

    def find_indices(self, file: str, listed_in: Path | None = None) -> list[int | None]:
        """Return the index of each sample that `file` may mean, and None for an image that is not scored."""
        file = fold_case(file.replace("\\", "/"))
        stems = [stem for stem in (file, get_stem(file)) if stem in self._index][:1]
        stems = stems or sorted(self._stems_by_number.get(file, set()))
        hint = "/".join(listed_in.absolute().parts[-2:]) if listed_in else ""
        return [self._indices[name] for stem in stems for name in self._index.find_matches(file, hint, stem)]


def _infer_category_ids(used_ids: set[int], names: Mapping[int, str], path: Path) -> dict[int, str]:
    """Return `names` numbered from 0 or from 1, whichever alone covers `used_ids`."""
    numberings = [ids for start in (0, 1) if used_ids <= (ids := {n + start: name for n, name in names.items()}).keys()]
    if used_ids and len(numberings) != 1:
        raise LookoutError(
            f"{path}: category ids {sorted(used_ids)} do not show how {', '.join(names.values())} are numbered; "
            "give a COCO file with their categories as --annotations"
        )
    log_message(f"Category ids: {', '.join(f'{number} is {name}' for number, name in numberings[0].items())}.")
    return numberings[0]


def _parse_json_file[Parsed](path: Path, schema: type[Parsed]) -> Parsed:
    try:
        return TypeAdapter(schema).validate_python(read_json(path))
    except ValidationError as error:
        first = error.errors()[0]
        raise LookoutError(
            f"{path}: not in COCO's format: {'.'.join(map(str, first['loc']))} {first['msg']}"
        ) from error
