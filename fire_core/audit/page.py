"""Render the audit's findings as a self-contained HTML page."""

import base64
import shlex
from collections.abc import Sequence
from html import escape
from pathlib import Path

import cv2

from fire_core.audit.findings import Finding
from fire_core.data.corrections import correct_sample
from fire_core.data.report import draw_sample_labels
from fire_core.storage import open_atomic
from fire_core.vision.images import Image, encode_image

MAX_FINDINGS = 500

_THUMBNAIL_SIZE = 360
_HIGHLIGHT_BGR = (0, 255, 255)
_STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; color: #222; margin: 1.5em }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 560px), 1fr)); gap: 1.5em }
article { border-top: 1px solid #ccc; overflow-wrap: anywhere }
h2 { font-size: 1em; margin: .5em 0 0 }
article p { margin: 0 0 .4em; color: #555 }
.images { display: grid; grid-template-columns: 1fr 1fr; gap: 4px }
figure { margin: 0; font-size: 12px; color: #555 }
img { display: block; width: 100%; aspect-ratio: 4 / 3; object-fit: contain; background: #222 }
dl { display: grid; grid-template-columns: auto 1fr; gap: 2px .6em; margin: .4em 0; font-size: 12px }
dd { margin: 0 }
code { user-select: all; background: #f2f2f2 }
"""


def write_audit_page(findings: Sequence[Finding], output_path: Path) -> None:
    """Write the first MAX_FINDINGS of `findings`, each with the commands that resolve it, to `output_path`."""
    count = f"The worst {MAX_FINDINGS} of {len(findings):,}" if len(findings) > MAX_FINDINGS else len(findings)
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>Label audit</title><style>{_STYLE}</style><h1>Label audit</h1>\n"
        f"<p>{count} images whose labels may be wrong. The yellow frame marks the region in question. "
        "Look before you accept: a suggestion comes from a small model, and some of these labels are right. "
        "Click a command to select it, run it in the workspace, and finish with <code>lookout run</code>.</p>\n<main>"
        + "\n".join(_render_finding(rank, finding) for rank, finding in enumerate(findings[:MAX_FINDINGS], 1))
        + "</main></html>\n"
    )
    with open_atomic(output_path) as file:
        file.write(page.encode())


def build_commands(finding: Finding) -> dict[str, str]:
    """Return the shell commands that resolve `finding`, by caption."""
    labels = [
        argument
        for name, boxes in finding.correction.items()
        for box in boxes or ["none"]
        for argument in (f"--{name}", box)
    ]
    file = ["--", finding.sample.name] if finding.sample.name.startswith("-") else [finding.sample.name]
    options = {"Accept": labels, "Exclude": ["--exclude"], "It is right": ["--keep"]}
    return {caption: shlex.join(["lookout", "data", "correct", *part, *file]) for caption, part in options.items()}


def _render_finding(rank: int, finding: Finding) -> str:
    sample = finding.sample
    labelled = draw_sample_labels(sample, _THUMBNAIL_SIZE)
    left, top, right, bottom = (finding.xyxy * _THUMBNAIL_SIZE / max(sample.size_wh)).round().astype(int).tolist()
    cv2.rectangle(labelled, (left - 3, top - 3), (right + 3, bottom + 3), _HIGHLIGHT_BGR, 2)
    suggested = draw_sample_labels(correct_sample(sample, dict(finding.correction)) or sample, _THUMBNAIL_SIZE)
    figures = _render_figure(labelled, "As labelled") + _render_figure(suggested, "Suggested")
    commands = "".join(
        f"<dt>{caption}<dd><code>{escape(command)}</code>" for caption, command in build_commands(finding).items()
    )
    return (
        f"<article><h2>{rank}. {finding.reason.capitalize()}</h2>"
        f"<p>{escape(sample.name)}, {sample.size_wh[0]} x {sample.size_wh[1]} pixels, score {finding.score:.3f}</p>"
        f'<div class="images">{figures}</div><dl>{commands}</dl></article>'
    )


def _render_figure(image: Image, caption: str) -> str:
    content = base64.b64encode(encode_image(image, ".jpg", [cv2.IMWRITE_JPEG_QUALITY, 75])).decode()
    source = f"data:image/jpeg;base64,{content}"
    return f'<figure><img alt="{caption}" src="{source}"><figcaption>{caption}</figcaption></figure>'
