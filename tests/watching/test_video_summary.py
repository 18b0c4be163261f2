import json

from pipelines.cli.detect import detect_files
from pipelines.cli.video_summary import VideoSummary
from tests.watching.fake_camera import LEFT, encode_h264, generate_frame, write_fake_bundle


def test_detect_ends_with_the_spans_of_smoke_and_keeps_json_lines_uniform(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    smoke_indices = {2, 3, 5, 6, 14}
    frames = [generate_frame(index, LEFT if index in smoke_indices else None) for index in range(16)]
    (video := tmp_path / "flight.mp4").write_bytes(encode_h264(frames, "mp4", rate=2))
    model = str(write_fake_bundle(tmp_path / "model"))
    expected = [
        f"Summary of {video} (16 frames, 0:07.5):",
        "  smoke from 0:01.0 to 0:03.0, in 4 frames, best 0.90 at 0:01.0",
        "  smoke in one frame, 0.90 at 0:07.0",
        "  no fire seen",
    ]
    detect_files([video], model)
    assert capsys.readouterr().out.splitlines()[-4:] == expected
    detect_files([video], model, as_json=True)
    output = capsys.readouterr()
    assert [json.loads(line)["frame"] for line in output.out.splitlines()] == list(range(16))
    assert output.err.splitlines()[-4:] == expected


def test_time_lapse_is_one_span_and_a_damaged_video_is_marked():
    summary = VideoSummary("a.mp4")
    for seconds, scores in ((0, [0.4]), (59.97, [0.8, 0.3]), (120, [0.5])):
        summary.add_frame(seconds, [{"label": "fire", "score": score} for score in scores])
    heading, span, _ = summary.format_lines()
    assert "the rest could not be processed" in heading
    assert span == "  fire from 0:00.0 to 2:00.0, in 3 frames, best 0.80 at 1:00.0"
