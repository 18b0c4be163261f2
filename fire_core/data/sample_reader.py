"""Read a source's images and their labels into samples, in parallel."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from fire_core.data.class_map import ClassNames
from fire_core.data.discovery import NO_LABEL_REASON, Problem, get_suffix
from fire_core.data.formats.annotation import Annotation, BadLabelError, Label, UnlabelledError
from fire_core.data.hints import NEGATIVES_CAUTION
from fire_core.data.labels import NO_CLASS_REASON, annotations_agree, apply_annotation
from fire_core.data.media import ImageFile
from fire_core.data.metadata import OVERLAY_REASON, MetadataCache, has_overlay
from fire_core.data.sample import ALL_CLASSES, Sample
from fire_core.data.source_settings import SourceSettings
from fire_core.documents import DocumentError
from fire_core.errors import LookoutError
from fire_core.vision.detections import CLASS_NAMES, Detections
from fire_core.vision.images import open_header

_BATCH_SIZE = 32


@dataclass(frozen=True)
class SampleReader:
    name: str
    root: Path
    settings: SourceSettings
    names: ClassNames
    metadata_cache: MetadataCache
    used_names: set[str] = field(default_factory=set)  # the class names of the shapes read so far
    unknown_names: dict[str, str] = field(default_factory=dict)  # those with no mapping -> a label file that has it
    unlabelled_images: set[str] = field(default_factory=set)  # those that a label file lists as not labelled

    def read_samples(self, image_files: list[ImageFile]) -> Iterator[tuple[Sample, bytes] | Problem]:
        """Yield a result for each file, in order. Hashing and decoding release the GIL, so threads suffice."""
        batches = (image_files[start : start + _BATCH_SIZE] for start in range(0, len(image_files), _BATCH_SIZE))
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            for results in pool.map(lambda batch: list(map(self._read_sample, batch)), batches):
                yield from results

    def _read_sample(self, image_file: ImageFile) -> tuple[Sample, bytes] | Problem:
        if not image_file.labels and not (self.settings.negatives or self.settings.footage):
            return Problem(image_file.file, NO_LABEL_REASON)
        path = image_file.extracted_path or self.root / image_file.file
        if self.unknown_names and image_file.labels:
            # The source will be refused. Only the other unknown names are needed, and no image is decoded for them.
            with suppress(LookoutError, BadLabelError, OSError):
                self._read_annotation(image_file.labels[0], open_header(path.read_bytes(), image_file.file).size)
            return Problem(image_file.file, "not read")
        try:
            content = path.read_bytes()
            if has_overlay(content, image_file.file):
                return Problem(image_file.file, OVERLAY_REASON)
            metadata = self.metadata_cache.get_metadata(content, image_file.file)
        except (LookoutError, OSError) as error:
            return Problem.from_error(image_file.file, error)
        sample = Sample(
            f"{self.name}/{image_file.file}", path, metadata.digest, metadata.size_wh, Detections.from_arrays()
        )
        if not image_file.labels:
            return sample, metadata.signature
        label, *other_labels = image_file.labels
        try:
            annotation = self._read_annotation(label, metadata.size_wh)
            sample = apply_annotation(sample, annotation, metadata, self.names, self._get_declared_classes())
        except UnlabelledError as error:
            self.unlabelled_images.add(image_file.file)
            return Problem.from_error(image_file.file, error)
        except (BadLabelError, DocumentError, OSError) as error:
            return Problem.from_error(label.file, error)
        if self.settings.footage and sample.unboxed:
            return Problem(image_file.file, f"{label.file} tags it as smoke or fire, but no shape shows where")
        if self.settings.negatives and not self.settings.footage and not sample.is_negative:
            raise LookoutError(f"{self.name}/{label.file} labels an object. Add the source without --negatives")
        for other_label in other_labels:
            if not self._is_consistent(annotation, not sample.is_negative, other_label, metadata.size_wh):
                hint = "" if get_suffix(label.file) == get_suffix(other_label.file) else ", or choose one with --format"
                reason = f"{label.file} and {other_label.file} label it differently; correct the wrong file{hint}"
                return Problem(image_file.file, reason)
        return sample, metadata.signature

    def _read_annotation(self, label: Label, size_wh: tuple[int, int]) -> Annotation:
        """Read `label` and record its class names. Raise BadLabelError if one is unknown."""
        annotation = label.read(size_wh)
        # An unknown tag, such as "night", matters only where the image would otherwise be a negative.
        shape_names = {shape.name for shape in annotation.shapes} or set(annotation.tags)
        self.used_names.update(shape_names)
        if unknown_names := [name for name in shape_names if not self.names.is_known(name)]:
            for name in unknown_names:
                self.unknown_names.setdefault(name, label.file)
            raise BadLabelError("unknown class")
        return annotation

    def _is_consistent(
        self, annotation: Annotation, has_boxes: bool, other_label: Label, size_wh: tuple[int, int]
    ) -> bool:
        """Return whether `other_label` is consistent with `annotation`."""
        try:
            return annotations_agree(annotation, other_label.read(size_wh), self.names, size_wh)
        except (BadLabelError, LookoutError, OSError):
            # It may be a caption, or a mask with no names. It may also have objects, so it rules out a negative.
            return has_boxes

    def _get_declared_classes(self) -> tuple[int, ...] | None:
        if self.settings.labelled:
            return tuple(sorted({CLASS_NAMES.index(name) for name in self.settings.labelled}))
        return ALL_CLASSES if self.settings.negatives else None


def fill_labelled_classes(samples: list[Sample], reader: SampleReader) -> list[Sample]:
    """Give the classes that the source names anywhere to the samples whose label file has no list of names."""
    if all(sample.labelled for sample in samples):
        return samples
    named_classes = {
        class_id for sample in samples for class_id in (*sample.labelled, *sample.ground_truth.class_ids.tolist())
    }
    labelled = tuple(
        sorted(named_classes.union(reader.names.source_classes, reader.names.get_covered_classes(reader.used_names)))
    )
    if not labelled and reader.used_names:
        raise LookoutError(f"{reader.name}: {NO_CLASS_REASON}. {NEGATIVES_CAUTION}")
    # A source with nothing but empty label files is a source of negatives.
    return [sample if sample.labelled else replace(sample, labelled=labelled or ALL_CLASSES) for sample in samples]


def restrict_mask_classes(samples: list[Sample]) -> list[Sample]:
    """Remove from each mask the classes that the source never segments, since their absence is not labelled."""
    segmented = {
        c
        for sample in samples
        if sample.mask
        for c in sample.ground_truth.class_ids.tolist()
        if c in sample.mask.classes
    }

    def restrict_mask(sample: Sample) -> Sample:
        if sample.mask is None or segmented.issuperset(sample.mask.classes):
            return sample
        classes = tuple(class_id for class_id in sample.mask.classes if class_id in segmented)
        return replace(sample, mask=replace(sample.mask, classes=classes) if classes else None)

    return list(map(restrict_mask, samples))
