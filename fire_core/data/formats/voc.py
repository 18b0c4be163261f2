"""Pascal VOC: an XML file per image. Its `filename` is often stale, so images are matched by the file's stem."""

from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from fire_core.data.class_map import ClassNames
from fire_core.data.discovery import Problem, SourceFiles, get_mask_stem, get_stem
from fire_core.data.formats.annotation import (
    Annotation,
    BadLabelError,
    Label,
    Size,
    create_box_shape,
    pair_labels_by_name,
    parse_number,
    parse_size,
    read_prefix,
    wrap_label_errors,
)
from fire_core.documents import MAX_IMAGE_LABEL_BYTES, read_xml


def find_labels(files: SourceFiles, names: ClassNames) -> list[Label | Problem]:
    """Return a label for each XML file that has an image's stem."""
    masked = set(map(get_mask_stem, files.masks))
    xml = (
        file
        for file in files.list_by_suffix(".xml")
        if not (get_stem(file) in masked and _has_mask_only(files.root / file))
    )
    return pair_labels_by_name(files, xml, partial(_read_annotation, files.root))


def _has_mask_only(path: Path) -> bool:
    """Return whether the file is segmented and has no object, as CVAT writes it for polygons. It is no negative."""
    content = read_prefix(path).lower()
    return b"<segmented>1" in content and b"<object" not in content


def _read_annotation(root: Path, file: str, size_wh: Size) -> Annotation:
    document = read_xml(root / file, MAX_IMAGE_LABEL_BYTES)
    if document.tag != "annotation":
        raise BadLabelError(f"not Pascal VOC: it starts with <{document.tag}>, not <annotation>")
    shapes = []
    for index, element in enumerate(document.iter("object"), 1):
        location = f"object {index}"
        with wrap_label_errors(location):
            corners = [parse_number(_get_text(element, f"bndbox/{edge}")) for edge in ("xmin", "ymin", "xmax", "ymax")]
            degrees = parse_number(element.findtext("attributes/attribute[name='rotation']/value") or 0)
            shapes.append(create_box_shape(_get_text(element, "name"), corners, location, degrees))
    size = parse_size(document.findtext("size/width"), document.findtext("size/height"))
    return Annotation(shapes, image_size_wh=size)


def _get_text(element: ElementTree.Element, path: str) -> str:
    if not (text := element.findtext(path, "").strip()):
        raise KeyError(path)
    return text
