import pytest

from fire_core.data.class_map import ClassNames
from fire_core.data.discovery import SourceFiles
from fire_core.errors import LookoutError
from fire_core.evaluation.yolo_results import read_yolo_results
from tests.data.factories import SMOKE_BOX, generate_photo, read_files, write_files


def read_results(root, predictions):
    files = {"a.1.jpg": generate_photo(0), "a.1.txt": "", "b.jpg": generate_photo(1), "b.txt": ""}
    samples = read_files(root / "set", files | {"data.yaml": "names: [fire, smoke]"}).samples
    names = ClassNames("s", SourceFiles(root / "set"), None, {})
    return [each.to_json() for each in read_yolo_results(write_files(root / "predict", predictions), samples, names)]


@pytest.mark.parametrize(
    ("line", "score"),
    [
        ("1 0.3 0.5 0.2 0.25 0.75", 0.75),
        ("1 0.3 0.5 0.2 0.25 0.75 1", 0.75),
        ("1 0.2 0.375 0.4 0.375 0.3 0.625 0.75", 0.75),
        ("1 0.3 0.5 0.2 0.25", 1),
    ],
    ids=["box", "tracked", "polygon", "no-score"],
)
def test_lines_give_detections_with_the_data_set_s_class_ids(tmp_path, line, score):
    expected = [[{"label": "smoke", "score": score, "box": SMOKE_BOX}], []]
    assert read_results(tmp_path, {"labels/a.1.txt": line, "notes.txt": "Hello"}) == expected


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ({"other.txt": ""}, "has no .txt file"),
        ({"run1/b.txt": "", "run2/b.txt": ""}, "are for one image"),
        ({"b.txt": "1 20 30 40 50 0.5"}, "b.txt: line 1"),
        ({"b.txt": "7 0.3 0.5 0.2 0.25 0.5"}, "class id 7 has no name"),
    ],
)
def test_unusable_directory_is_refused(tmp_path, predictions, message):
    with pytest.raises(LookoutError, match=message):
        read_results(tmp_path, predictions)
