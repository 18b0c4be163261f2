"""Render the data report, a self-contained HTML page."""

import base64
import io
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

import cv2
import numpy as np
from matplotlib.figure import Figure

from fire_core.data.clip import Clip
from fire_core.data.footage import count_footage, read_clips
from fire_core.data.ledger import SPLITS
from fire_core.data.merge import MergedData, read_merged
from fire_core.data.sample import ALL_CLASSES, Sample, read_samples, read_unboxed_samples
from fire_core.vision.detections import CLASS_NAMES, Detections
from fire_core.vision.drawing import CLASS_COLOURS_BGR, draw_detections
from fire_core.vision.images import Image, compute_resized_wh, read_image, resize_long_side
from fire_core.vision.retinex import apply_bf_msr, apply_msr, compute_entropy, compute_psnr

_KIND_TITLES = {"smoke": "Smoke only", "fire": "Fire only", "both": "Smoke and fire", "negative": "Negative"}
_SHEET_IMAGE_COUNT = 12
_CLIP_COUNT = 48  # per split
_SCENE_COUNT = 6
_ENHANCED_IMAGE_COUNT = 24
_THUMBNAIL_SIZE = 256
_ENLARGED_SIZE = 640
_JPEG_OPTIONS = [cv2.IMWRITE_JPEG_QUALITY, 70]
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 1120px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ddd }
table { border-collapse: collapse; margin: 1em 0 }
th, td { padding: .25em .8em; border-bottom: 1px solid #eee; text-align: left; overflow-wrap: anywhere }
th:first-child { min-width: 6.5em }
.numbers { overflow-x: auto }
.numbers :is(th, td):not(:first-child) { text-align: right; font-variant-numeric: tabular-nums; overflow-wrap: normal }
.note { background: #fff4d6; padding: .6em 1em }
.sheet { display: grid; grid-template-columns: repeat(auto-fill, minmax(150px, 1fr)); gap: 8px }
.sheet img { display: block; width: 100%; aspect-ratio: 4 / 3; object-fit: contain; background: #222 }
figure { margin: 0 }
figcaption { font-size: 11px; color: #555; overflow-wrap: anywhere }
img { max-width: 100% }
h3, .note { overflow-wrap: anywhere }
.zoom { display: block; cursor: zoom-in }
.sheet .zoom { aspect-ratio: 4 / 3 }
.zoom input { position: absolute; opacity: 0 }
.zoom :focus-visible + img { outline: 2px solid #06c }
.zoom :checked + img {
  position: fixed; inset: 0; z-index: 1; width: 100%; height: 100%; object-fit: contain;
  background: #111; cursor: zoom-out
}
@media (max-width: 600px) { table { font-size: 12px; width: 100% } th, td { padding: .25em .3em } }
"""


def write_data_report(merged_directory: Path, splits_directory: Path, output_path: Path) -> None:
    """Write the report on the outputs of the merge and split stages to `output_path`."""
    data = read_merged(merged_directory)
    members = {split: read_samples(splits_directory / f"{split}.jsonl") for split in SPLITS}
    summary = json.loads((splits_directory / "summary.json").read_bytes())
    # In digest order, the first few are an unbiased sample that changes little as data is added.
    samples = sorted((sample for split in SPLITS for sample in members[split]), key=lambda sample: sample.digest)
    clips = {split: read_clips(splits_directory / f"{split}.clips.jsonl") for split in SPLITS}
    sections = {}
    if samples:
        sections = {
            "Composition": _render_composition(members, samples),
            "Box sizes": _render_box_sizes(samples),
            "Labels": _render_contact_sheets(samples),
            "Largest scenes": _render_largest_scenes(members),
            "BF-MSR": _render_enhancement(samples),
        }
    unboxed = {split: read_unboxed_samples(splits_directory, split) for split in SPLITS}
    if any(unboxed.values()):
        sections["Positives with no box"] = _render_unboxed(unboxed)
    if any(clips.values()):
        sections["Footage"] = _render_footage(clips)
    sections["Left out"] = _render_exclusions(data, summary["held_out"])
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>Data report</title><style>{_STYLE}</style><h1>Data report</h1>\n"
        + "".join(f'<p class="note">{escape(note)}</p>\n' for note in summary["notes"])
        + "".join(f"<h2>{title}</h2>\n{body}\n" for title, body in sections.items())
    )
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_text(page + "</html>\n", encoding="utf-8", errors="backslashreplace")


def _render_composition(members: dict[str, list[Sample]], samples: list[Sample]) -> str:
    columns = [*members.values(), samples]
    kinds = [Counter(sample.kind for sample in column) for column in columns]
    by_kind: list[Sequence[object]] = [
        *([title, *(counts[kind] for counts in kinds)] for kind, title in _KIND_TITLES.items()),
        ["Total", *map(len, columns)],
        ["Fraction", *(f"{len(column) / max(len(samples), 1):.1%}" for column in columns)],
        ["Scenes", *(len({sample.scene for sample in column}) for column in columns)],
    ]
    by_source = [Counter(sample.source for sample in column) for column in columns]
    masked = Counter(sample.source for sample in samples if sample.mask)
    partial = Counter(sample.source for sample in samples if sample.labelled != ALL_CLASSES)
    return _render_table(["Images", *SPLITS, "all"], by_kind, is_numeric=True) + _render_table(
        ["Source", *SPLITS, "all", "with a mask", "labelled for one class"],
        [
            [name, *(counts[name] for counts in by_source), masked[name], partial[name]]
            for name in sorted(by_source[-1])
        ],
        is_numeric=True,
    )


def _render_unboxed(members: dict[str, list[Sample]]) -> str:
    samples = sorted((sample for split in SPLITS for sample in members[split]), key=lambda sample: sample.digest)
    counts = [Counter(sample.kind for sample in column) for column in (*members.values(), samples)]
    rows = [[title, *(column[kind] for column in counts)] for kind, title in _KIND_TITLES.items() if counts[-1][kind]]
    sheet = _render_sheet(
        (draw_sample_labels(each), f"{each.kind}: {each.name}") for each in samples[:_SHEET_IMAGE_COUNT]
    )
    table = _render_table(["Images", *SPLITS, "all"], rows, is_numeric=True)
    return f"<p>The detector neither trains on these nor is scored on them.</p>{table}{sheet}"


def _render_footage(clips: dict[str, list[Clip]]) -> str:
    totals = [count_footage(column) for column in (*clips.values(), [c for split in SPLITS for c in clips[split]])]
    rows: list[Sequence[object]] = [
        *([key.title(), *(total[key] for total in totals)] for key in ("frames", "clips", "scenes", "fires", "boxes")),
        ["Hours with no fire", *(f"{total['negative_seconds'] / 3600:,.1f}" for total in totals)],
    ]
    parts = [_render_table(["Footage", *SPLITS, "all"], rows, is_numeric=True)]
    for split, split_clips in clips.items():
        selected = sorted(split_clips[:: len(split_clips) // _CLIP_COUNT + 1], key=lambda clip: clip.scene)
        if selected:
            parts.append(f"<h3>{split}: {len(selected):,} of {len(split_clips):,} clips</h3>")
            parts.append(_render_sheet(map(_draw_clip, selected)))
    return "\n".join(parts)


def _draw_clip(clip: Clip) -> tuple[Image, str]:
    """Return the last frame that has a box, or else the middle frame, and a caption."""
    index = max(clip.boxes, default=len(clip.times) // 2)
    boxes = clip.boxes.get(index, np.zeros((0, 4)))
    ground_truth = Detections.from_arrays(boxes, [CLASS_NAMES.index("smoke")] * len(boxes))
    image = draw_sample_labels(Sample(clip.name, clip.images[index], clip.digests[index], clip.size_wh, ground_truth))
    state = {np.inf: "no fire", -np.inf: "no negatives"}.get(clip.ignition_time, "one ignition")
    return image, f"{clip.name}: {len(clip.times):,} frames, {state}"


def _render_box_sizes(samples: list[Sample]) -> str:
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    axes = figure.subplots()
    sides: list[list[float]] = [[] for _ in CLASS_NAMES]
    for sample in samples:
        for (x1, y1, x2, y2), class_id in zip(
            sample.ground_truth.xyxy.tolist(), sample.ground_truth.class_ids, strict=True
        ):
            sides[class_id].append(((x2 - x1) * (y2 - y1)) ** 0.5 * 640 / max(sample.size_wh))
    rows = []
    for name, values, colour in zip(CLASS_NAMES, sides, CLASS_COLOURS_BGR, strict=True):
        edges = np.geomspace(2, 640, 41)
        counts = np.histogram(np.clip(values, 2, 640), edges)[0]
        axes.stairs(counts, edges, label=name, color=tuple(level / 255 for level in colour[::-1]), linewidth=2)
        rows.append([name, len(values), *np.histogram(values, [0, 32, 96, np.inf])[0].tolist()])
    axes.set(xscale="log", xlabel="square root of the box's area, in pixels of a 640 px image", ylabel="boxes")
    axes.set_xticks([4, 8, 16, 32, 96, 256, 640], map(str, [4, 8, 16, 32, 96, 256, 640]))
    axes.minorticks_off()
    axes.legend(frameon=False)
    chart = io.BytesIO()
    figure.savefig(chart, format="png", dpi=100, metadata={"Software": None})
    table = _render_table(["Class", "boxes", "under 32 px", "32 to 96 px", "over 96 px"], rows, is_numeric=True)
    return table + _render_image(chart.getvalue(), "png", "Histogram of box sizes")


def _render_contact_sheets(samples: list[Sample]) -> str:
    parts = ["<p>Check that each box has the right name: a swapped class order shows here first.</p>"]
    for source in sorted({sample.source for sample in samples}):
        source_samples = [sample for sample in samples if sample.source == source]
        # Kinds are interleaved, so that a rare kind is always included.
        ranked = [
            (rank, sample)
            for kind in _KIND_TITLES
            for rank, sample in enumerate(
                [sample for sample in source_samples if sample.kind == kind][:_SHEET_IMAGE_COUNT]
            )
        ]
        selected = [sample for _, sample in sorted(ranked, key=lambda pair: pair[0])[:_SHEET_IMAGE_COUNT]]
        sheet = _render_sheet((draw_sample_labels(sample), sample.name) for sample in selected)
        parts.append(f"<h3>{escape(source)}</h3>{sheet}")
    return "\n".join(parts)


def _render_largest_scenes(members: dict[str, list[Sample]]) -> str:
    sizes = Counter((split, sample.scene) for split in SPLITS for sample in members[split])
    parts = []
    for (split, scene), size in sizes.most_common(_SCENE_COUNT):
        if size > 1:
            scene_samples = [sample for sample in members[split] if sample.scene == scene]
            selected = scene_samples[:: -(-size // (_SHEET_IMAGE_COUNT // 2))]
            parts.append(f"<h3>{size:,} images, in {split}</h3>")
            parts.append(_render_sheet((draw_sample_labels(sample), sample.name) for sample in selected))
    return "\n".join(parts) or "<p>No two images show the same scene.</p>"


def _render_enhancement(samples: list[Sample]) -> str:
    originals = sorted(
        (_read_thumbnail(sample) for sample in samples[:_ENHANCED_IMAGE_COUNT]), key=lambda image: float(image.mean())
    )
    versions = {
        "Original": originals,
        "MSR": list(map(apply_msr, originals)),
        "BF-MSR": list(map(apply_bf_msr, originals)),
    }
    rows = []
    for method, images in versions.items():
        ratios = [ratio for pair in zip(originals, images, strict=True) if np.isfinite(ratio := compute_psnr(*pair))]
        mean_psnr = f"{np.mean(ratios):.1f}" if ratios and images is not originals else "-"
        rows.append([method, f"{np.mean([compute_entropy(image) for image in images]):.2f}", mean_psnr])
    captioned_images = [
        (images[index], f"{method}, {compute_entropy(images[index]):.2f} bits")
        for index in range(min(4, len(originals)))
        for method, images in versions.items()
    ]
    return (
        f"<p>Means over {len(originals)} images at {_THUMBNAIL_SIZE} px, each enhanced in full; "
        "the darkest are shown.</p>"
        + _render_table(["Method", "entropy (bits)", "PSNR to the original (dB)"], rows, is_numeric=True)
        + _render_sheet(captioned_images)
    )


def _render_exclusions(data: MergedData, held_out: list[str]) -> str:
    tables: list[tuple[str, list[str], list[Sequence[object]]]] = [
        ("Problems", ["File", "Reason"], [(problem.file, problem.reason) for problem in data.problems]),
        (
            "Exact duplicates",
            ["File", "Identical to"],
            [(copy, original) for original, copies in data.duplicates.items() for copy in copies],
        ),
        ("Held out for linking two splits", ["File"], [(name,) for name in held_out]),
    ]
    parts = []
    for title, header, rows in tables:
        parts.append(f"<h3>{title}: {len(rows):,}</h3>")
        if rows:
            state = " open" if len(rows) <= 20 else ""
            parts.append(f"<details{state}><summary>Show them</summary>{_render_table(header, rows)}</details>")
    return "\n".join(parts)


def _read_thumbnail(sample: Sample) -> Image:
    return resize_long_side(read_image(sample.image), _THUMBNAIL_SIZE)


def draw_sample_labels(sample: Sample, long_side: int = _ENLARGED_SIZE) -> Image:
    """Return the image of `sample` at `long_side`, with its boxes and masks."""
    size_wh, planes = compute_resized_wh(sample.size_wh, long_side), None
    if sample.mask:
        planes = np.stack([cv2.resize(plane.view(np.uint8), size_wh) > 0 for plane in sample.mask.decode_planes()])
    return draw_detections(
        resize_long_side(read_image(sample.image), long_side),
        sample.ground_truth.rescale_boxes(sample.size_wh, size_wh),
        planes,
        show_scores=False,
    )


def _render_sheet(captioned_images: Iterable[tuple[Image, str]]) -> str:
    figures = (
        f"<figure>{_render_image(cv2.imencode('.jpg', image, _JPEG_OPTIONS)[1].tobytes(), 'jpeg', caption)}"
        f"<figcaption>{escape(caption)}</figcaption></figure>"
        for image, caption in captioned_images
    )
    return f'<div class="sheet">{"".join(figures)}</div>'


def _render_image(content: bytes, image_format: str, description: str) -> str:
    """Return an image that a click or the space key enlarges and reduces, through a checkbox rather than a script."""
    source = f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
    return f'<label class="zoom"><input type="checkbox"><img alt="{escape(description)}" src="{source}"></label>'


def _render_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, is_numeric: bool = False) -> str:
    def render_row(cells: Sequence[object], tag: str) -> str:
        texts = (f"{cell:,}" if isinstance(cell, int) else escape(str(cell)) for cell in cells)
        return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in texts)}</tr>"

    body = render_row(header, "th") + "".join(render_row(cells, "td") for cells in rows)
    return f'<div class="numbers"><table>{body}</table></div>' if is_numeric else f"<table>{body}</table>"
