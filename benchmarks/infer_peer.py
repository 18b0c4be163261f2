"""Times Ultralytics' `predict` on request. Started by `inference.py`, with the Python of the peer's environment."""

import json
import os
import shutil
import sys
import time
import timeit
from functools import partial
from pathlib import Path

if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the peer logs to stdout
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(Path.cwd())}
    os.environ |= {"CI": "true", "NNCF_CI": "1", "ORT_DISABLE_TELEMETRY": "1"}  # its exporters' telemetry

    import cv2
    import torch
    import ultralytics.data.utils
    from ultralytics import YOLO

    ultralytics.data.utils.check_font = lambda *_, **__: None
    if not hasattr(torch.jit, "trace"):  # torch 2.16 made it private, and the peer's OpenVINO export calls it
        torch.jit.trace = torch.jit._trace.trace
    frame = cv2.imread("images/frame.png")
    Path("data.yaml").write_text(f"path: {Path.cwd()}\ntrain: images\nval: images\nnames: [smoke, fire]\n")

    def build_predictor(model: str, **settings: object) -> partial[object]:
        call = partial(YOLO(model, task="detect").predict, frame, verbose=False, device=job["device"], **settings)
        call()
        return call

    rows = {}
    for name in ("yolov8n", "yolo26n"):
        if name == "yolov8n" and Path(job["weights"]).is_file():
            shutil.copy(job["weights"], f"{name}.pt")
        elif not Path(f"{name}.pt").exists():
            untrained = YOLO(f"{name}.yaml")
            untrained.model = type(untrained.model)(f"{name}.yaml", nc=2, verbose=False)
            untrained.model.args = {}
            untrained.save(f"{name}.pt")
        if job["device"] == "cuda":
            rows[f"Peer {name}, float16"] = (
                build_predictor(f"{name}.pt", imgsz=640, quantize=16),
                torch.get_num_threads(),
            )
            continue
        if not job["cpu_time"]:
            rows[f"Peer {name}, default"] = build_predictor(f"{name}.pt", imgsz=640), torch.get_num_threads()
            rows[f"Peer {name}, torch on every core"] = rows[f"Peer {name}, default"][0], os.cpu_count()
        for label, settings in (("OpenVINO", {}), ("OpenVINO int8", {"int8": True, "data": "data.yaml"})):
            exported = f"{name}{'_int8' if settings else ''}_openvino_model"
            if not Path(exported).exists():
                exported = YOLO(f"{name}.pt").export(format="openvino", imgsz=(384, 640), **settings)
            rows[f"Peer {name}, {label} at 384x640"] = build_predictor(exported, imgsz=(384, 640)), 1

    print(json.dumps(list(rows)), file=replies, flush=True)
    clock = time.process_time if job["cpu_time"] else time.perf_counter
    for label in sys.stdin:
        call, threads = rows[label.strip()]
        torch.set_num_threads(threads)
        print(json.dumps(timeit.repeat(call, timer=clock, number=1, repeat=job["calls"])), file=replies, flush=True)
