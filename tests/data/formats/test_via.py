import math

import pytest

from fire_core.errors import LookoutError
from tests.data.factories import (
    FIRE,
    SMOKE_BOX,
    list_boxes,
    read_files,
)
from tests.data.formats.builders import (
    BOTH,
    generate_photos,
    list_boxes_by_file,
)

RECTANGLE = {"name": "rect", "x": 20, "y": 30, "width": 20, "height": 20}


def build_via(geometry=RECTANGLE, **attributes):
    regions = [{"shape_attributes": geometry, "region_attributes": attributes}]
    return {"a.jpg1": {"filename": "a.jpg", "regions": regions}, "b.jpg2": {"filename": "b.jpg", "regions": []}}


def read_via(root, document, **settings):
    return read_files(root, generate_photos("a.jpg", "b.jpg") | {"via.json": document}, **settings)


@pytest.mark.parametrize(
    "document",
    [
        build_via(label="smoke", note="faint"),
        build_via(name="plume 7", kind={"smoke": True, "fire": False}),
        {"_via_settings": {}, "_via_img_metadata": build_via(object="Smoke")},
        {key: entry | {"regions": dict(enumerate(entry["regions"]))} for key, entry in build_via(a="smoke").items()},
        build_via({"name": "polygon", "all_points_x": [20, 40, 30], "all_points_y": [30, 30, 50]}, label="smoke"),
        build_via({"name": "circle", "cx": 30, "cy": 40, "r": 10}, label="smoke"),
        build_via({"name": "ellipse", "cx": 30, "cy": 40, "rx": 10, "ry": 10, "theta": math.pi / 2}, label="smoke"),
    ],
)
def test_exports_and_projects(tmp_path, document):
    contents = read_via(tmp_path, document)
    assert list_boxes_by_file(contents) == {"a.jpg": BOTH[:1], "b.jpg": []} and contents.problems == []


def test_regions_with_no_attribute_need_a_class(tmp_path):
    with pytest.raises(LookoutError, match=r"--classes CLASS$"):
        read_via(tmp_path, build_via())
    assert list_boxes(read_via(tmp_path, build_via(), classes=["fire"]).samples[0]) == [(FIRE, SMOKE_BOX)]


@pytest.mark.parametrize(
    ("document", "message"),
    [(build_via(a="smoke", b="fire"), "attribute a or b"), ({"b": build_via()["b.jpg2"]}, "has no region")],
)
def test_ambiguous_file_is_refused(tmp_path, document, message):
    with pytest.raises(LookoutError, match=message):
        read_via(tmp_path, document)
