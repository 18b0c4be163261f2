"""One Ultralytics training run. Started by `training.py`, with the Python of the peer's own environment."""

import json
import os
import sys
import time
from pathlib import Path

from benchmarks.timing_lock import TimingLock

if __name__ == "__main__":
    job, lock = json.loads(sys.argv[1]), TimingLock()
    work_directory, output_directory, settings = (
        Path(job["work_directory"]),
        Path(job["output_directory"]),
        job["settings"],
    )
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(output_directory)}

    import torch
    import ultralytics.data.utils
    import ultralytics.engine.trainer
    from ultralytics import YOLO

    # Each of these downloads a file.
    ultralytics.data.utils.check_font = lambda *_, **__: None
    ultralytics.engine.trainer.check_amp = lambda *_, **__: True
    ultralytics.engine.trainer.BaseTrainer.read_results_csv = lambda _: {}  # it needs polars, only to save a copy

    timing, epoch_start_times, use_all_cores = {"rates": []}, [], settings.pop("use_all_cores", True)

    def start_epoch(trainer: object) -> None:
        if use_all_cores:
            torch.set_num_threads(min(os.cpu_count() or 1, 8))  # it would leave one core idle
        if len(epoch_start_times) == 1 and not job["scored"]:
            lock.acquire_exclusive()
        epoch_start_times.append(time.time())

    def end_epoch(trainer: ultralytics.engine.trainer.BaseTrainer) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        timing["finished"] = time.time()
        timing["rates"].append(len(trainer.train_loader.dataset) / (timing["finished"] - epoch_start_times[-1]))
        if len(timing["rates"]) == settings["epochs"]:
            (output_directory / "timing.json").write_text(json.dumps(timing))
            if not job["scored"]:
                lock.release()
                sys.exit()

    model = YOLO(settings.pop("model"))
    model.add_callback("on_train_epoch_start", start_epoch)
    model.add_callback("on_train_epoch_end", end_epoch)
    fixed = {"pretrained": False, "val": False, "plots": False, "cache": "ram", "deterministic": False}
    model.train(
        data=str(work_directory / "yolo/data.yaml"), project=str(output_directory), name="run", **fixed, **settings
    )

    model = YOLO(output_directory / "run/weights/last.pt")
    for split in ("val", "test"):
        directory = work_directory / "yolo/images" / split
        results = [
            {
                "image_id": Path(result.path).name,
                "category_id": int(c),
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "score": score,
            }
            for result in model.predict(
                directory, imgsz=settings["imgsz"], conf=0.001, max_det=100, stream=True, verbose=False
            )
            for x1, y1, x2, y2, score, c in result.boxes.data.tolist()
        ]
        (output_directory / f"{split}.json").write_text(json.dumps(results))
