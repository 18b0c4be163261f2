"""Builders of label files in several formats."""

import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet

from tests.data.factories import (
    FIRE,
    FIRE_BOX,
    HEIGHT,
    SMOKE,
    SMOKE_BOX,
    WIDTH,
    generate_photo,
    list_boxes,
)

BOTH = [(SMOKE, SMOKE_BOX), (FIRE, FIRE_BOX)]
NAMES = {"classes.txt": "smoke\nfire\n"}
SQUARE = [[20, 30], [40, 30], [40, 50], [20, 50]]


def build_voc(*objects, size=(WIDTH, HEIGHT)):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    body = "".join(f"<object><name>{n}</name><bndbox>{corners.format(*box)}</bndbox></object>" for n, box in objects)
    stated = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>stale.jpg</filename>{stated}{body}</annotation>"


def build_coco(annotations, categories, file_name="a.jpg"):
    return {
        "images": [{"id": 0, "file_name": file_name, "width": WIDTH, "height": HEIGHT}],
        "annotations": [{"image_id": 0, **annotation} for annotation in annotations],
        "categories": [{"id": number, "name": name} for number, name in categories.items()],
    }


def build_mask(smoke=0, fire=0):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[30:50, 20:40], mask[10:30, 60:80] = smoke, fire
    return mask


def encode_image(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def generate_photos(*names):
    return {name: generate_photo(seed) for seed, name in enumerate(names)}


def list_boxes_by_file(contents):
    return {sample.name.removeprefix("s/"): list_boxes(sample) for sample in contents.samples}


def list_reasons(contents):
    return [problem.reason for problem in contents.problems]


def encode_parquet(rows, features=None):
    table = pyarrow.Table.from_pylist(rows)
    if features:
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    file = io.BytesIO()
    pyarrow.parquet.write_table(table, file, row_group_size=2)
    return file.getvalue()
