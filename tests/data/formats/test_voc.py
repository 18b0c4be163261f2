import pytest

from tests.data.factories import (
    HEIGHT,
    SMOKE_BOX,
    WIDTH,
    generate_photo,
    list_boxes,
    read_files,
)
from tests.data.formats.builders import BOTH, build_voc


@pytest.mark.parametrize("size", [(WIDTH, HEIGHT), (0, 0), ("", "")])
def test_voc_ignores_a_missing_size_and_a_stale_file_name(tmp_path, size):
    label = "\ufeff" + build_voc((" Smoke\r\n", SMOKE_BOX), ("fire", [80.0, 30, 60, 10]), size=size)
    assert (
        list_boxes(read_files(tmp_path, {"JPEGImages/a.jpg": generate_photo(0), "Annotations/a.XML": label}).samples[0])
        == BOTH
    )
