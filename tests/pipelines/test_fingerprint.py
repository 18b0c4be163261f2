"""Which source edits invalidate which stages."""

import shutil

import pytest

from fire_core import fingerprint
from tests.pipelines.cli_runner import CHECKOUT

STAGES = ("merge", "preprocess", "parent", "train", "export", "predict", "evaluate")


def clear_caches():
    fingerprint.fingerprint_code.cache_clear()
    fingerprint._parse_module.cache_clear()


@pytest.fixture
def source_root(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_ROOT", tmp_path)
    yield tmp_path
    clear_caches()


def test_edits_invalidate_only_the_stages_that_execute_them(source_root):
    def compute_fingerprints():
        clear_caches()
        return {stage: fingerprint.fingerprint_code(f"pipelines.stages.{stage}:run") for stage in STAGES}

    for package in ("fire_core", "pipelines"):
        shutil.copytree(CHECKOUT / package, source_root / package, ignore=shutil.ignore_patterns("__pycache__"))
    before = compute_fingerprints()
    for file_name, affected, unaffected in [
        ("drawing.py", {"evaluate"}, {"train", "export", "preprocess", "merge"}),
        ("detector.py", {"export", "predict"}, {"train", "preprocess", "merge"}),
        ("predictions.py", {"export", "predict", "evaluate"}, {"train", "preprocess", "merge"}),
        ("onnx_export.py", {"export"}, {"train", "preprocess", "predict"}),
        ("quantization.py", {"export"}, {"train", "preprocess", "predict"}),
        ("matching.py", {"evaluate"}, {"train", "preprocess"}),
        ("warm_start.py", {"parent"}, {"train", "preprocess", "merge"}),
        ("mtl_fsfdet.py", {"train"}, {"preprocess", "merge"}),  # imported by a name in a string
        ("retinex.py", {"preprocess", "evaluate"}, {"merge"}),
    ]:
        file = min(source_root.rglob(file_name))  # in fire_core, if both packages have one
        file.write_text(f"{file.read_text()}\nprint('a side effect of the import')\n")
        after = compute_fingerprints()
        changed = {stage for stage in STAGES if after[stage] != before[stage]}
        assert affected <= changed and not unaffected & changed, file_name
        before = after

    # Training imports these two modules, but runs none of the edited definitions.
    for file_name, old, new in [("bundle.py", "indent=1", "indent=2"), ("openvino_backend.py", '"LATENCY"', '"OTHER"')]:
        (file,) = source_root.rglob(file_name)
        file.write_text(file.read_text().replace(old, new))
    after = compute_fingerprints()
    assert after["train"] == before["train"] and after["export"] != before["export"]


ENTRY = """
from fire_core import helpers
from fire_core.fingerprint import exclude_from_fingerprint

def run(x):
    "Docstring."
    from fire_core.helpers import Scaler  # comment
    if x < 0:
        raise ValueError(f"negative {x}")
    report(x)
    return Scaler().apply(x) + helpers.OFFSET

@exclude_from_fingerprint
def report(x):
    print(helpers.unused(x), "report")
"""
HELPERS = """
OFFSET, FACTOR = 11, 22

class Scaler:
    def apply(self, x):
        return x * FACTOR * 33

def unused(x):
    return x + 44
"""


@pytest.mark.parametrize(
    ("old", "new", "expected_change"),
    [
        *[(text, "edited", False) for text in ("Docstring.", "comment", "negative")],
        ('"report"', '"edited"', False),
        ("44", "0", False),
        ("if x < 0:", "\n\n    if (x<0):", False),
        *[(number, "0", True) for number in ("11", "22", "33")],
        ("x < 0", "x <= 0", True),
        ("ValueError", "TypeError", True),
    ],
)
def test_fingerprint_covers_executed_code_only(source_root, old, new, expected_change):
    def fingerprint_sources(entry, helpers):
        (source_root / "fire_core").mkdir(exist_ok=True)
        (source_root / "fire_core/entry.py").write_text(entry)
        (source_root / "fire_core/helpers.py").write_text(helpers)
        clear_caches()
        return fingerprint.fingerprint_code("fire_core.entry:run")

    assert old in ENTRY + HELPERS
    edited = fingerprint_sources(ENTRY.replace(old, new), HELPERS.replace(old, new))
    assert (edited != fingerprint_sources(ENTRY, HELPERS)) == expected_change
