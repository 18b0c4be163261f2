"""Training speed and accuracy, ours beside Ultralytics', one table per call. See docs/benchmarks.md."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from scipy.stats import ttest_ind

from benchmarks.corpus import prepare, prepare_extra_samples
from fire_core.data.class_map import ClassNames
from fire_core.data.discovery import SourceFiles
from fire_core.data.sample import read_samples
from fire_core.data.source import SourceSettings, read_source
from fire_core.errors import LookoutError
from fire_core.evaluation.coco_results import read_coco_results
from fire_core.evaluation.metrics import score_detections
from fire_core.inference.bundle import Bundle
from fire_core.inference.predictions import CachedDetector
from fire_core.training.presets import build_ablation_rows, detect_default_preset, get_default_recipe

DEFAULT_BACKBONE = get_default_recipe("scout", "quick").backbone
PUBLISHED_GAINS = {"mtl-fsfdet": 5.3, "sps-yolov5": 2.0}  # points of mAP50
SEED_COUNT = 3

_EXPORT_LOCK = threading.Lock()  # the ONNX exporter keeps global state


@dataclass
class Row:
    label: str
    script: str
    settings: dict[str, Any]
    scored: bool
    uses_extra: bool = False  # whether it also trains on the sources in --extra
    has_busy_neighbour: bool = False  # whether another process keeps one core busy


def build_our_row(architecture: str, preset: str, note: str = "", *, scored: bool = False, **changes: Any) -> Row:
    settings = get_default_recipe(architecture, preset).model_dump() | changes
    if architecture == "yolov8":
        settings["distil"] = 0  # from scratch, like the peer's
    return Row(f"{architecture}{note}", "train_ours.py", settings, scored)


def build_peer_row(model: str, note: str = "", *, scored: bool = False, **settings: Any) -> Row:
    return Row(f"Peer {model}{note}", "train_peer.py", {"model": f"{model}.yaml", "batch": 16} | settings, scored)


def build_cpu_rows() -> list[Row]:
    return [
        build_peer_row("yolov8n", scored=True, epochs=10, imgsz=256, device="cpu"),
        build_our_row("scout", "quick", scored=True, size=256, device="cpu"),
        build_peer_row("yolov8n", ", its own thread count", epochs=2, imgsz=256, device="cpu", use_all_cores=False),
        build_our_row("yolov8", "quick", size=256, epochs=2, device="cpu"),
    ]


def build_cpu_640_rows() -> list[Row]:
    return [build_our_row("scout", "quick", scored=True, size=640, epochs=16, grow_from=0.4, zoom=0.35, device="cpu")]


def build_cpu_shared_rows() -> list[Row]:
    row = build_our_row("scout", "quick", size=256, grow_from=1, epochs=2, device="cpu")
    return [row, replace(row, label="scout, beside a busy process", has_busy_neighbour=True)]


def build_gpu_speed_rows() -> list[Row]:
    tuned = {"imgsz": 640, "epochs": 4, "workers": 16, "close_mosaic": 0}
    compiled, uncompiled = ({"epochs": 4, "compile": flag} for flag in (True, False))
    scale_m = {"scale": "m", "backbone": DEFAULT_BACKBONE}  # no pretrained start, which does not affect speed
    return [
        build_peer_row("yolov8n", ", compiled", compile="reduce-overhead", **tuned),
        build_peer_row("yolov8n", batch=64, **tuned),
        build_peer_row("yolov5m", **tuned),
        build_our_row("yolov8", "standard", ", compiled", **compiled),
        build_our_row("mtl-fsfdet", "standard", ", compiled", **compiled),
        build_our_row("sps-yolov5", "standard", ", scale m, compiled", **scale_m, **compiled),
        build_our_row("yolov8", "standard", **uncompiled),
        build_our_row("mtl-fsfdet", "standard", **uncompiled),
        build_our_row("sps-yolov5", "standard", ", scale m", **scale_m, **uncompiled),
        build_our_row("yolov8", "standard", ", streamed", stream=True, **uncompiled),
        build_our_row("yolov8", "standard", ", AdamW", optimizer="adamw", **uncompiled),
        build_our_row("yolov8", "standard", ", batch 64", batch=64, **uncompiled),
    ]


def build_gpu_accuracy_rows() -> list[Row]:
    return [
        build_peer_row("yolov8n", scored=True, imgsz=640, epochs=100, batch=64, workers=16),
        *(build_our_row(name, "standard", scored=True) for name in ("yolov8", "mtl-fsfdet", "sps-yolov5", "scout")),
        build_our_row("scout", "standard", ", short", scored=True, epochs=10),
        build_our_row("sps-yolov5", "standard", ", from scratch", scored=True, backbone=DEFAULT_BACKBONE),
    ]


def build_gpu_best_rows() -> list[Row]:
    large = {"backbone": "convnext_tiny.in12k_ft_in1k", "scale": "s", "backbone_rate": 0.05, "epochs": 15}
    rows = [
        build_our_row("scout", "standard", scored=True),
        build_our_row("scout", "standard", ", ConvNeXt-T", scored=True, **large),
        build_our_row("mtl-fsfdet", "standard", scored=True),
        build_our_row("mtl-fsfdet", "standard", ", ConvNeXt-T teacher", scored=True, backbone=large["backbone"]),
    ]
    return [*rows, *(replace(row, label=f"{row.label}, extra sources", uses_extra=True) for row in rows)]


def build_gpu_papers_rows() -> list[Row]:
    """Return the first and last row of each paper's ablation table, SEED_COUNT times each."""
    tables = build_ablation_rows({name: get_default_recipe(name, "standard") for name in PUBLISHED_GAINS})
    return [
        Row(f"{label}, seed {seed}", "train_ours.py", recipe.model_dump() | {"seed": seed}, scored=True)
        for name, table in tables.items()
        for label, recipe in ((f"{name}'s baseline", table[0][1]), (name, table[-1][1]))
        for seed in range(SEED_COUNT)
    ]


def print_paper_gains(scores_by_label: dict[str, float]) -> None:
    """Print each paper's gain over its baseline, with Welch's 95% interval over the seeds."""
    for name, published_gain in PUBLISHED_GAINS.items():
        full, baseline = (
            [score for label, score in scores_by_label.items() if label.startswith(f"{model}, seed")]
            for model in (name, f"{name}'s baseline")
        )
        if min(len(full), len(baseline)) > 1:
            gain = statistics.mean(full) - statistics.mean(baseline)
            low, high = ttest_ind(full, baseline, equal_var=False).confidence_interval()
            print(f"\n{name}: {gain:+.1f} mAP50 ({low:+.1f} to {high:+.1f}); its paper reports {published_gain:+.1f}")


TABLES = {
    "cpu": build_cpu_rows,
    "cpu-640": build_cpu_640_rows,
    "cpu-shared": build_cpu_shared_rows,
    "gpu-speed": build_gpu_speed_rows,
    "gpu-accuracy": build_gpu_accuracy_rows,
    "gpu-best": build_gpu_best_rows,
    "gpu-papers": build_gpu_papers_rows,
}


def measure_row(row: Row, work_directory: Path, peer_python: Path, keep: Path | None) -> list[str]:
    """Train one row in its own process, and return its table cells."""
    output_directory = Path(tempfile.mkdtemp(dir=work_directory))
    is_peer = row.script == "train_peer.py"
    job = json.dumps(
        {
            "work_directory": str(work_directory),
            "output_directory": str(output_directory),
            "settings": row.settings,
            "scored": row.scored,
            "uses_extra": row.uses_extra,
        }
    )
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(output_directory / "compiled")}
    # The checkout need not be installed.
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).parents[1]), environment.get("PYTHONPATH")])
    )
    start_time = time.time()
    command = [peer_python if is_peer else sys.executable, Path(__file__).with_name(row.script), job]
    with ExitStack() as stack:
        if row.has_busy_neighbour:
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        subprocess.run(command, check=True, stdout=sys.stderr, cwd=output_directory, env=environment)
    timing = json.loads((output_directory / "timing.json").read_text())
    rate = statistics.median(timing["rates"][1:] or timing["rates"])  # the first epoch holds the warm-up
    scores = (score_peer_model if is_peer else score_our_model)(work_directory, output_directory) if row.scored else []
    if keep:
        ignored = shutil.ignore_patterns("pack", "checkpoints", "compiled")
        shutil.copytree(output_directory, keep / row.label, ignore=ignored, dirs_exist_ok=True)
    shutil.rmtree(output_directory)
    accuracy = [f"{100 * score:.1f}" for score in (*scores, statistics.mean(scores))] if scores else [""] * 3
    counts = [str(row.settings[key]) for key in ("batch", "epochs")]
    speed = [f"{rate:.0f}", f"{timing['finished'] - start_time:.0f}", timing.get("graphed", "")]
    return [row.label, *counts, *speed, *accuracy]


def score_our_model(work_directory: Path, output_directory: Path) -> list[float]:
    from fire_core.export.onnx_export import export_bundle  # it needs OpenVINO, which a table of speeds does not

    splits = [read_samples(work_directory / f"splits/{split}.jsonl") for split in ("val", "test")]
    with _EXPORT_LOCK:
        export_bundle(
            output_directory / "model.safetensors", output_directory / "bundle", splits[0], data_hash="", code_hash=""
        )
    as_exported = CachedDetector(Bundle.open(output_directory / "bundle"))
    return [score_detections(samples, as_exported.predict_samples(samples))["map50"] for samples in splits]


def score_peer_model(work_directory: Path, output_directory: Path) -> list[float]:
    exported = read_source("yolo", work_directory / "yolo", SourceSettings()).samples
    names = ClassNames("yolo", SourceFiles(work_directory / "yolo"), None, {})
    scores = []
    for split in ("val", "test"):
        samples = [sample for sample in exported if sample.image.parent.name == split]
        scores.append(
            score_detections(samples, read_coco_results(output_directory / f"{split}.json", samples, None, names))[
                "map50"
            ]
        )
    return scores


def shrink_row(row: Row) -> Row:
    size = "imgsz" if row.script == "train_peer.py" else "size"
    return replace(row, settings=row.settings | {size: 64, "epochs": 1, "compile": False})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("corpus", type=Path, help="the directory with the four sources and reference-split.csv")
    parser.add_argument("--peer-python", type=Path, default=Path(".venv-peer/bin/python"))
    parser.add_argument("--rows", type=int, nargs="+", help="only these, counted from 1")
    parser.add_argument("--keep", type=Path, help="a directory for the trained models, as inference.py takes them")
    parser.add_argument("--backbone-weights", type=Path, help="a directory with one for each backbone, by its name")
    parser.add_argument("--extra", type=Path, help="the directory with the four extra sources, for gpu-best")
    parser.add_argument("--rehearse", action="store_true", help="one epoch at 64 px, to try the script")
    parser.add_argument("--jobs", type=int, default=1, help="rows that start at once; wall times then include waits")
    options = parser.parse_args()
    if options.table.startswith("gpu") and not options.rehearse and detect_default_preset() == "quick":
        parser.error(f"{options.table} needs a GPU; --rehearse tries it without one")

    rows = [row for number, row in enumerate(TABLES[options.table](), 1) if number in (options.rows or [number])]
    if (uses_extra := any(row.uses_extra for row in rows)) and not options.extra:
        parser.error(f"{options.table} needs --extra")
    for row in rows:
        if options.backbone_weights and "backbone" in row.settings:
            row.settings["backbone_weights"] = str(options.backbone_weights.resolve() / row.settings["backbone"])
    columns = ["Model", "Batch", "Epochs", "Images/s", "Wall time, s", "CUDA graph", "val mAP50", "test mAP50", "Mean"]
    failures, scores_by_label = [], {}
    with tempfile.TemporaryDirectory() as work_directory:
        prepare(options.corpus.resolve(), Path(work_directory))
        if uses_extra:
            prepare_extra_samples(options.corpus.resolve(), options.extra.resolve(), Path(work_directory))
        print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|", flush=True)

        def print_row(row: Row) -> None:
            try:
                cells = measure_row(row, Path(work_directory), options.peer_python.absolute(), options.keep)
            except (subprocess.CalledProcessError, LookoutError) as error:
                failures.append(f"{row.label}: {error if isinstance(error, LookoutError) else 'see its output above'}")
                cells = [row.label, "failed", *[""] * (len(columns) - 2)]
            if cells[-1]:
                scores_by_label[row.label] = float(cells[-1])
            print("| " + " | ".join(cells) + " |", flush=True)

        with ThreadPoolExecutor(options.jobs) as pool:
            list(pool.map(print_row, map(shrink_row, rows) if options.rehearse else rows))
    print_paper_gains(scores_by_label)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
