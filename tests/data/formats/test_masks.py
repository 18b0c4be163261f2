import cv2
import numpy as np
import PIL.Image
import pytest

from fire_core.errors import LookoutError
from tests.data.factories import (
    FIRE,
    SMOKE_BOX,
    generate_photo,
    list_boxes,
    read_files,
)
from tests.data.formats.builders import BOTH, build_mask, encode_image


@pytest.mark.parametrize(
    ("file", "mask"),
    [
        ("masks/a.png", build_mask(255)),
        ("masks/a.png", build_mask(1)),
        ("labels/a.png", build_mask(255).astype(np.uint16) * 257),
        ("masks/a.jpg", build_mask(255)),
        ("masks/a.png", encode_image(PIL.Image.fromarray(build_mask(1) > 0))),
        ("masks/a.png", np.dstack([build_mask(0), build_mask(0), build_mask(128)])),
        ("masks/a.png", np.dstack([build_mask(0)] * 3 + [build_mask(255)])),
        ("masks/a.png", cv2.resize(build_mask(255), None, fx=2, fy=2)),
        ("images/a_mask.png", build_mask(255)),
    ],
    ids=["255", "1", "16-bit", "jpeg", "1-bit", "red", "alpha", "larger", "beside"],
)
def test_binary_masks(tmp_path, file, mask):
    (sample,) = read_files(tmp_path, {"images/a.jpg": generate_photo(0), file: mask}, classes=["fire"]).samples
    assert list_boxes(sample) == [(FIRE, SMOKE_BOX)] and sample.labelled == sample.mask.classes == (FIRE,)
    assert np.array_equal(sample.mask.decode_planes()[FIRE], build_mask(1))


@pytest.mark.parametrize("names", ["smoke\nfire", "__ignore__\n_background_\nsmoke\nfire"])
@pytest.mark.parametrize("palette", [False, True])
def test_class_index_masks(tmp_path, names, palette):
    mask = build_mask(1, 2)
    mask[70:74, :6], mask[:2] = 1, 255  # too small for a box, and void
    image = PIL.Image.fromarray(mask)
    if palette:
        image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0] + [224] * 759)
    masks = {"masks/a.png": encode_image(image), "masks/b.png": build_mask()}
    marked, blank = read_files(
        tmp_path, {"images/a.jpg": generate_photo(0), "images/b.jpg": generate_photo(1), "classes.txt": names, **masks}
    ).samples
    assert list_boxes(marked) == BOTH and np.array_equal(marked.mask.decode_planes(), [build_mask(1), build_mask(0, 1)])
    assert blank.is_negative and not blank.mask.decode_planes().any()


@pytest.mark.parametrize(
    ("mask", "classes", "message"),
    [
        (build_mask(255), None, "--classes CLASS$"),
        (build_mask(1, 2), None, "values 1, 2 have no name.*--classes CLASS,CLASS$"),
        (build_mask(255), ["smoke", "fire"], "value 255 has no name"),
        (build_mask(1, 2), ["smoke"], "value 2 has no name"),
        (build_mask(128, 255), ["smoke"], "value 128 has no name"),
        (np.dstack([build_mask(0), build_mask(0, 255), build_mask(255)]), ["smoke"], "several colours"),
    ],
)
def test_ambiguous_mask_is_refused(tmp_path, mask, classes, message):
    with pytest.raises(LookoutError, match=message):
        read_files(tmp_path, {"images/a.jpg": generate_photo(0), "masks/a.png": mask}, classes=classes)


def test_cvat_colour_masks_override_empty_xml(tmp_path):
    legend = "# label:color_rgb:parts:actions\r\nbackground:0,0,0::\r\nfire:250,50,83::\r\nsmoke:250,125,87::\r\n"
    bgr = np.array([(0, 0, 0), (87, 125, 250), (83, 50, 250), (1, 2, 3)], np.uint8)
    files = {"labelmap.txt": legend}
    for seed, mask in enumerate([build_mask(1, 2), build_mask(0, 2), build_mask(), build_mask(3)]):
        files[f"JPEGImages/{seed}.jpg"], files[f"SegmentationClass/{seed}.png"] = generate_photo(seed), bgr[mask]
        files[f"Annotations/{seed}.xml"] = f"<annotation><segmented>{int(mask.any())}</segmented></annotation>"
    contents = read_files(tmp_path, files)
    assert [sorted(list_boxes(sample)) for sample in contents.samples] == [BOTH, BOTH[1:], []]
    assert np.array_equal(contents.samples[0].mask.decode_planes(), [build_mask(1), build_mask(0, 1)])
    assert [problem.reason for problem in contents.problems] == ["the colour 3,2,1 is not in labelmap.txt"]


def test_roboflow_masks_use_the_class_table(tmp_path):
    table = "Pixel Value, Class\r\n0, background\r\n1, fire\r\n2, smoke"
    files = {"train/a.jpg": generate_photo(0), "train/a_mask.png": build_mask(2, 1), "train/_classes.csv": table}
    assert sorted(list_boxes(read_files(tmp_path, files).samples[0])) == BOTH
    with pytest.raises(LookoutError, match="says that id 0 is fire"):
        read_files(tmp_path, classes=["smoke", "fire"])


@pytest.mark.parametrize("directory", ["SegmentationClass", "SegmentationClassPNG"])
def test_previews_of_labelme_s_converters_are_not_images(tmp_path, directory):
    files = {
        "JPEGImages/a.jpg": generate_photo(0),
        f"{directory}/a.png": build_mask(1, 2),
        "SegmentationObjectPNG/a.png": build_mask(2, 1),
    }
    previews = {"SegmentationClassVisualization/a.jpg": generate_photo(1), "Visualization/a.jpg": generate_photo(2)}
    contents = read_files(tmp_path, files | previews | {"class_names.txt": "_background_\nsmoke\nfire"})
    assert list(map(list_boxes, contents.samples)) == [BOTH] and contents.problems == []
