import os
from functools import partial
from pathlib import Path

import psutil
import pytest

from fire_core.errors import LookoutError
from fire_core.inference.worker_pool import detect_in_workers


@pytest.fixture
def build_detector(tmp_path, monkeypatch):
    """Return a picklable factory of a function that returns its file's text and its process's id."""
    (tmp_path / "text_detector.py").write_text(
        "import os\n"
        "def detect(file, threshold):\n"
        "    print('noise on stdout')\n"
        "    return os._exit(3) if file.name == 'crash' else (file.read_text(), os.getpid())\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return partial(partial, __import__("text_detector").detect)


def test_results_keep_the_order_of_the_files(build_detector, tmp_path):
    files = [tmp_path / str(index) for index in range(7)]
    for file in files:
        file.write_text(file.name)
    texts, process_ids = zip(*detect_in_workers(build_detector, files, 2), strict=True)
    assert texts == tuple("0123456")
    assert len(set(process_ids) - {os.getpid()}) == 2
    assert not any(map(psutil.pid_exists, process_ids))


@pytest.mark.parametrize(
    ("name", "error", "message"), [("missing", FileNotFoundError, "missing"), ("crash", LookoutError, "status 3")]
)
def test_a_failure_in_a_worker_is_raised(name, error, message, build_detector):
    with pytest.raises(error, match=message):
        list(detect_in_workers(build_detector, [Path(name)], 1))
