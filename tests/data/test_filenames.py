import pytest

from fire_core.data.filenames import get_group_keys, parse_date, parse_timestamp


@pytest.mark.parametrize(
    ("stem", "expected"),
    [
        ("cam1700000000", (3, "2023-11-14", 1700000000)),
        ("cam_1700000000250", (4, "2023-11-14", 1700000000.25)),
        ("1700000000_+00060", (0, "2023-11-14", 1700000000)),
        ("Cam-2023-11-14T22-13-20Z", (4, "2023-11-14", 1700000000)),
        ("cam_2023-11-14_1700000000", (4, "2023-11-14", 1700000000)),
        ("cam_2023.11.14_a", (4, "2023-11-14", None)),
        ("cam_2023-02-31_a", None),
        ("9f3a1700000000be44c1d0aa93be77c2", None),
        ("3f2b8c1e-9a4d-4c6b-8e2f-a1700000000b", None),
    ],
)
def test_parsing_and_grouping_agree(stem, expected):
    assert parse_timestamp(stem) == expected
    assert parse_date(f"source/{stem}.jpg") == (expected and expected[1])


def test_unix_time_after_letters_identifies_the_camera():
    assert get_group_keys("s/cam1700000000.jpg", None) == get_group_keys("s/cam1700090000.jpg", None) == ["camera:/cam"]
