import av
import pytest

from fire_core.data.source import SourceSettings, list_source_files
from fire_core.errors import LookoutError
from tests.data.factories import (
    FIRE,
    HEIGHT,
    SMOKE,
    SMOKE_BOX,
    WIDTH,
    generate_photo,
    read_files,
)
from tests.data.formats.builders import (
    BOTH,
    generate_photos,
    list_boxes_by_file,
    list_reasons,
)

LABELS = "<labels><label><name>smoke</name></label><label><name>fire</name></label></labels>"


def build_cvat(body, task=""):
    return f'<?xml version="1.0"?><annotations><meta><task>{task}{LABELS}</task></meta>{body}</annotations>'


def build_box(xyxy, attributes='label="smoke"'):
    return '<box {} xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(attributes, *xyxy)


def build_image(name, body="", attributes=""):
    return f'<image name="{name}" width="{WIDTH}" height="{HEIGHT}" {attributes}>{body}</image>'


def build_track(*shapes):
    boxes = (build_box(xyxy, f'frame="{index}" outside="{outside}"') for index, xyxy, outside in shapes)
    return f'<track label="smoke">{"".join(boxes)}</track>'


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (build_box(SMOKE_BOX), SMOKE_BOX),
        (build_box([20, 35, 60, 45], 'label="smoke" rotation="90"'), [35, 20, 45, 60]),
        ('<polygon label="smoke" points="20,30;40,30;30,50"/>', SMOKE_BOX),
        ('<ellipse label="smoke" cx="30" cy="40" rx="20" ry="10" rotation="90"/>', [20, 20, 40, 60]),
        ('<mask label="smoke" rle="1, 2, 3" left="20" top="30" width="3" height="2"/>', [21, 30, 23, 31]),
    ],
)
def test_shapes_give_boxes_and_an_empty_image_is_a_negative(tmp_path, shape, expected):
    label = build_cvat(build_image("a.jpg", shape) + build_image("b.jpg"))
    contents = read_files(tmp_path, generate_photos("images/a.jpg", "images/b.jpg") | {"annotations.xml": label})
    assert list_boxes_by_file(contents) == {"images/a.jpg": [(SMOKE, expected)], "images/b.jpg": []}
    assert contents.problems == [] and contents.samples[1].labelled == (SMOKE, FIRE)


def test_tags_and_points_are_never_negatives(tmp_path):
    body = build_image("a.jpg", '<tag label="fire"/>') + build_image("b.jpg", '<points label="smoke" points="1,2"/>')
    contents = read_files(tmp_path, generate_photos("a.jpg", "b.jpg") | {"annotations.xml": build_cvat(body)})
    assert contents.samples == [] and [sample.unboxed for sample, _ in contents.unboxed] == [(FIRE,)]
    assert list_reasons(contents) == ["shape 1 of b.jpg: a points has no area"]


def test_project_subsets_share_file_names(tmp_path):
    body = build_image("a.jpg", build_box(SMOKE_BOX), 'subset="Train"') + build_image("a.jpg", "", 'subset="Test"')
    files = generate_photos("images/Test/a.jpg", "images/Train/a.jpg") | {"annotations.xml": build_cvat(body)}
    assert list(list_boxes_by_file(read_files(tmp_path, files)).values()) == [[], BOTH[:1]]


def test_tracks_are_interpolated_and_end_where_outside(tmp_path):
    track = build_track((12, SMOKE_BOX, 0), (16, [40, 30, 60, 50], 0), (18, SMOKE_BOX, 1))
    task = "<start_frame>10</start_frame><stop_frame>18</stop_frame><frame_filter>step=2</frame_filter>"
    frames = generate_photos(*(f"images/frame_{index:06d}.PNG" for index in range(10, 22, 2)))
    contents = read_files(tmp_path, frames | {"annotations.xml": build_cvat(track, task)})
    expected = [[], BOTH[:1], [(SMOKE, [30, 30, 50, 50])], [(SMOKE, [40, 30, 60, 50])], []]
    assert list(list_boxes_by_file(contents).values()) == expected
    assert [problem.file for problem in contents.problems] == ["s/images/frame_000020.PNG"]


def test_frames_after_an_unfinished_track_are_not_negatives(tmp_path):
    label = build_cvat(build_track((0, SMOKE_BOX, 0)), "<size>2</size>")
    contents = read_files(tmp_path, generate_photos("frame_000000.png", "frame_000001.png") | {"a.xml": label})
    assert list_boxes_by_file(contents) == {"frame_000000.png": BOTH[:1]}


def test_tracks_label_the_frames_of_their_video(tmp_path):
    label = build_cvat(build_track((4, SMOKE_BOX, 0), (5, SMOKE_BOX, 1)), "<size>10</size>")
    with pytest.raises(LookoutError, match="need their frames"):
        read_files(tmp_path, {"annotations.xml": label})
    with av.open(str(tmp_path / "ridge.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", rate=2, width=WIDTH, height=HEIGHT)
        for index in range(10):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(generate_photo(index), format="bgr24")))
        container.mux(stream.encode())
    assert list(list_boxes_by_file(read_files(tmp_path)).values()) == [[], BOTH[:1], []]
    assert list_source_files(tmp_path, SourceSettings()) == ["annotations.xml", "ridge.mp4"]
