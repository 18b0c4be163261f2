"""CPU time to read the same boxes in each label format, at two sizes.

    python benchmarks/label_formats.py --images 2500 25000 --formats coco csv cvat parquet

Each image has four boxes, and file names repeat across directories (clipN/0001.jpg). All images are one small JPEG
whose metadata is cached, so the time is that of finding, pairing and parsing, with no decoding to hide it.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from fire_core.data.source import SourceSettings, read_source
from fire_core.vision.images import encode_image

SIDE = 100  # pixels, so that percentages and pixels are equal
CLIP_FRAME_COUNT = 10
BOXES_XYWH = [(10 + 20 * index, 10, 15, 30) for index in range(4)]
CORNERS = [(x, y, x + width, y + height) for x, y, width, height in BOXES_XYWH]
YOLO_TEXT = "".join(f"0 {(x + w / 2) / SIDE} {(y + h / 2) / SIDE} {w / SIDE} {h / SIDE}\n" for x, y, w, h in BOXES_XYWH)
IMAGE = encode_image(np.full((SIDE, SIDE, 3), 90, np.uint8), ".jpg")

Files = dict[str, str | bytes]


def build_coco(names: list[str]) -> Files:
    images = [{"id": index, "file_name": name, "width": SIDE, "height": SIDE} for index, name in enumerate(names)]
    boxes = [{"image_id": image["id"], "category_id": 1, "bbox": box} for image in images for box in BOXES_XYWH]
    return {
        "all.json": json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "smoke"}]})
    }


def build_csv(names: list[str]) -> Files:
    rows = (f"{name},{SIDE},{SIDE},smoke,{','.join(map(str, box))}\n" for name in names for box in CORNERS)
    return {"all.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\n" + "".join(rows)}


def build_cvat(names: list[str]) -> Files:
    boxes = "".join('<box label="smoke" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(*box) for box in CORNERS)
    images = "".join(f'<image name="{name}" width="{SIDE}" height="{SIDE}">{boxes}</image>' for name in names)
    return {"all.xml": f"<annotations>{images}</annotations>"}


def build_parquet(names: list[str]) -> Files:
    rows = [{"image": {"bytes": IMAGE, "path": name}, "annotations": YOLO_TEXT} for name in names]
    file = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return {"all.parquet": file.getvalue().to_pybytes()}


def build_jsonl(names: list[str]) -> Files:
    objects = {"bbox": BOXES_XYWH, "categories": [0] * len(BOXES_XYWH)}
    return {"metadata.jsonl": "\n".join(json.dumps({"file_name": name, "objects": objects}) for name in names)}


def build_label_studio(names: list[str]) -> Files:
    values = [dict(zip(("x", "y", "width", "height"), box, strict=True)) for box in BOXES_XYWH]
    annotations = [{"result": [{"value": value | {"rectanglelabels": ["smoke"]}} for value in values]}]
    return {"all.json": json.dumps([{"data": {"image": name}, "annotations": annotations} for name in names])}


def build_via(names: list[str]) -> Files:
    shapes = [dict(zip(("name", "x", "y", "width", "height"), ("rect", *box), strict=True)) for box in BOXES_XYWH]
    regions = [{"shape_attributes": shape, "region_attributes": {"label": "smoke"}} for shape in shapes]
    return {"all.json": json.dumps({name: {"filename": name, "regions": regions} for name in names})}


def build_yolo(names: list[str]) -> Files:
    return {name.replace(".jpg", ".txt"): YOLO_TEXT for name in names}


def build_voc(names: list[str]) -> Files:
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(f"<object><name>smoke</name><bndbox>{corners.format(*box)}</bndbox></object>" for box in CORNERS)
    return {name.replace(".jpg", ".xml"): f"<annotation>{objects}</annotation>" for name in names}


def build_labelme(names: list[str]) -> Files:
    shapes = [{"label": "smoke", "shape_type": "rectangle", "points": [box[:2], box[2:]]} for box in CORNERS]
    return {name.replace(".jpg", ".json"): json.dumps({"shapes": shapes}) for name in names}


BUILDERS: dict[str, Callable[[list[str]], Files]] = {
    name.removeprefix("build_"): function for name, function in dict(globals()).items() if name.startswith("build_")
}


def measure_read(format_name: str, image_count: int, directory: Path) -> float:
    """Write a source into `directory`, and return the CPU seconds to read it."""
    names = [f"clip{index // CLIP_FRAME_COUNT}/{index % CLIP_FRAME_COUNT:04d}.jpg" for index in range(image_count)]
    files = BUILDERS[format_name](names) | ({} if format_name == "parquet" else dict.fromkeys(names, IMAGE))
    root = directory / str(image_count)
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    start = time.process_time()
    contents = read_source("source", root, SourceSettings(classes=["smoke"]), directory / "cache")
    seconds = time.process_time() - start
    if sum(len(sample.ground_truth) for sample in contents.samples) != image_count * len(BOXES_XYWH):
        raise RuntimeError(f"{format_name}: boxes are missing: {contents.problems[:1]}")
    return round(seconds, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, nargs="+", default=[2500, 25_000])
    parser.add_argument("--formats", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    arguments = parser.parse_args()
    for format_name in arguments.formats:
        with tempfile.TemporaryDirectory() as directory:
            measure_read(format_name, 1, Path(directory))  # fills the cache and imports the reader
            seconds = {count: measure_read(format_name, count, Path(directory)) for count in arguments.images}
        print(json.dumps({"format": format_name, "cpu_s": seconds}), flush=True)


if __name__ == "__main__":
    main()
