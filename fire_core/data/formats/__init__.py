"""Label formats. Each is a file with a `find_labels` function, and a line in FORMATS."""

# Some data sets have the same labels in several formats. They must agree, and an image takes those of the first
# format, so the formats that store class names come first.
FORMATS = {
    "coco": "fire_core.data.formats.coco:find_labels",
    "cvat": "fire_core.data.formats.cvat:find_labels",
    "labelstudio": "fire_core.data.formats.label_studio:find_labels",
    "via": "fire_core.data.formats.via:find_labels",
    "labelme": "fire_core.data.formats.labelme:find_labels",
    "voc": "fire_core.data.formats.voc:find_labels",
    "yolo": "fire_core.data.formats.yolo:find_labels",
    "masks": "fire_core.data.formats.masks:find_labels",
    "csv": "fire_core.data.formats.csv_boxes:find_labels",
    "huggingface": "fire_core.data.formats.huggingface:find_labels",
    "huggingface-xyxy": "fire_core.data.formats.huggingface:find_corner_labels",
    "directories": "fire_core.data.formats.directories:find_labels",
}
# The files do not show that these apply, so they are read only if the `format` setting names them.
EXPLICIT_FORMATS = ("huggingface-xyxy", "directories")


def list_detected_formats() -> list[str]:
    """Return the names of the formats that are recognised from the files."""
    return [name for name in FORMATS if name not in EXPLICIT_FORMATS]
