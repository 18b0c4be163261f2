"""Measure the champion's time per image through Python, the CLI and HTTP. Run it in a workspace."""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import httpx

from fire_core import Detector
from fire_core.vision.images import read_image, write_image

SIZES_WH = ((320, 240), (1280, 720), (4000, 3000))
LOOKOUT = Path(sys.executable).with_name("lookout")


def measure_milliseconds(call: Callable[[], object], repeats: int) -> str:
    return f"{1000 * statistics.median(timeit.repeat(call, number=1, repeat=repeats)):,.1f}"


def post_image(client: httpx.Client, content: bytes) -> None:
    client.post("/detect", files={"image": content}).raise_for_status()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path)
    image, detector = read_image(parser.parse_args().photo), Detector.load()
    print(
        "| Photo | Python, array | Python, JPEG | HTTP, JPEG | `lookout detect`, whole process |\n|---|---|---|---|---|"
    )
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        subprocess.Popen([LOOKOUT, "serve", "--port", "0"], stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            client = httpx.Client(base_url=re.search(r"http://[\d.:]+\d", server.stdout.readline())[0], trust_env=False)
            for width, height in SIZES_WH:
                array, file = cv2.resize(image, (width, height)), Path(temporary_directory, "photo.jpg")
                write_image(file, array)
                calls = (
                    partial(detector, array),
                    partial(detector, file),
                    partial(post_image, client, file.read_bytes()),
                )
                command = partial(subprocess.run, [LOOKOUT, "detect", file], check=True, capture_output=True)
                cells = [
                    f"{width}x{height}",
                    *(measure_milliseconds(call, 31) for call in calls),
                    measure_milliseconds(command, 3),
                ]
                print(f"| {' | '.join(cells)} |")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
