"""CSV: a row per box, with its file, its class, and its corners or its position and size."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

from fire_core.data.class_map import ClassNames
from fire_core.data.discovery import Problem, SourceFiles, get_suffix
from fire_core.data.formats.annotation import (
    Annotation,
    Label,
    Size,
    create_box_shape,
    parse_number,
    parse_size,
    wrap_label_errors,
)
from fire_core.data.tables import Row, iterate_header_candidates, normalise_header, read_rows
from fire_core.documents import DocumentError
from fire_core.vision.images import IMAGE_SUFFIXES
from fire_core.vision.video import VIDEO_SUFFIXES

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_BOX_LAYOUTS = (
    _CORNERS,
    *((*origin, *size) for size in (("w", "h"), ("width", "height")) for origin in (("cx", "cy"), ("xmin", "ymin"))),
)
_ALIASES = {
    alias: column
    for column, aliases in {
        "filename": "file image img path filepath imagepath imagename imagefile imagefilename imageid video name",
        "class": "label classname labelname category categoryname classid labelid categoryid",
        "xmin": "x1 left x xtl bboxx",
        "ymin": "y1 top y ytl bboxy",
        "xmax": "x2 right xbr",
        "ymax": "y2 bottom ybr",
        "cx": "xcenter xcentre centerx centrex xc",
        "cy": "ycenter ycentre centery centrey yc",
        "w": "bboxwidth boxwidth bboxw",
        "h": "bboxheight boxheight bboxh",
        "imagewidth": "imgwidth",
        "imageheight": "imgheight",
    }.items()
    for alias in aliases.split()
}
_HEADERLESS_COLUMNS = ["filename", *_CORNERS, "class"]  # RetinaNet's, which Roboflow exports
_LIKELY_CLASS_COLUMNS = ("cls", "type", "kind", "tag", "object", "objecttype", "objectclass")
_NON_CLASS_COLUMNS = ("filename", "split", "set", "subset", "source", "camera", "annotator")
_MAX_CLASS_COUNT = 50
_MAX_FRACTION = 1.01
_NUMBER = re.compile(r"\s*-?[\d.,]+\s*")
_GROUPED_NUMBER = re.compile(r"[1-9][.,]\d{3}")


def find_labels(files: SourceFiles, names: ClassNames) -> Iterator[Label | Problem]:
    """Yield a label for each image, and each time in a video, that a CSV file with box columns lists."""
    for file in files.list_by_suffix(".csv", ".tsv"):
        try:
            table = _read_table(files.root / file, names)
        except DocumentError as error:
            yield Problem.from_error(file, error)
        else:
            yield from _create_labels(table, file, files) if table else ()


def _read_table(path: Path, names: ClassNames) -> "_Table | None":
    """Return the boxes of `path`, or None if it is another kind of table."""
    has_header = has_box_rows = False
    for cells, line, reader in iterate_header_candidates(path):
        header = normalise_header(cells, _ALIASES)
        if layout := next((layout for layout in _BOX_LAYOUTS if {"filename", *layout} <= set(header)), None):
            if any("%" in (cell := cells[header.index(column)]) or "percent" in cell.lower() for column in layout):
                raise DocumentError(path, "its coordinates are in percent; convert them to pixels or to fractions")
            rows = read_rows(path, reader, header)
            table = _Table(rows if "class" in header else _add_class_column(rows, header, names), layout, names)
            has_bare_origin = layout != _CORNERS and normalise_header(cells, {})[header.index(layout[0])] == "x"
            if has_bare_origin and rows and table.has_fractions:  # YOLO's x and y are a centre
                raise DocumentError(path, "x, y in fractions may be a centre or corner; name them cx, cy or left, top")
            return table
        if not has_header and _is_headerless_row(cells):
            first_row = line, dict(zip(_HEADERLESS_COLUMNS, map(str.strip, cells), strict=True))
            return _Table([first_row, *read_rows(path, reader, _HEADERLESS_COLUMNS)], _CORNERS, names)
        has_header |= len(list(filter(None, cells))) > 4  # one that is not understood, so the column order is unknown
        has_image = any(get_suffix(cell.strip()) in IMAGE_SUFFIXES for cell in cells)
        has_box_rows |= has_image and sum(_NUMBER.fullmatch(cell) is not None for cell in cells) >= 4
    if has_box_rows:
        raise DocumentError(path, f"may hold boxes, but has no header with the columns filename, {', '.join(_CORNERS)}")
    return None


def _add_class_column(rows: list[Row], header: list[str], names: ClassNames) -> list[Row]:
    """Take as the class a column with smoke or fire in it, or else a likely one. Without any, every box is class 0."""
    texts = {
        column: {text for _, row in rows if (text := row.get(column)) and not _NUMBER.fullmatch(text)}
        for column in header
    }
    columns = [column for column in header if names.get_covered_classes(texts[column])]
    columns += [column for column in header if column in _LIKELY_CLASS_COLUMNS]
    if 0 not in names.by_id_with_mapped:  # or the hint to name class 0 would merge all the classes of such a column
        columns += [c for c in header if c not in _NON_CLASS_COLUMNS and 1 < len(texts[c]) <= _MAX_CLASS_COUNT]
    return [(line, row | {"class": row.get(columns[0], "")}) for line, row in rows] if columns else rows


def _is_headerless_row(cells: list[str]) -> bool:
    if len(cells) != len(_HEADERLESS_COLUMNS) or get_suffix(cells[0].strip()) not in IMAGE_SUFFIXES:
        return False
    return not any(cells[1:]) or (cells[5].strip()[:1].isalpha() and all(cell[:1].isdecimal() for cell in cells[1:5]))


def _create_labels(table: "_Table", file: str, files: SourceFiles) -> Iterator[Label | Problem]:
    find_image = cache(partial(files.index.find_image, label_file=file))
    rows_by_frame: dict[tuple[str, float | None], list[Row]] = defaultdict(list)
    for line, row in table.rows:
        if isinstance(image := find_image(row.get("filename", "")), Problem):
            yield image
            continue
        try:
            seconds = parse_number(row.get("seconds", "")) if get_suffix(image) in VIDEO_SUFFIXES else None
        except ValueError:
            yield Problem(file, f"line {line}: a box in a video needs its time, in a column named seconds")
        else:
            rows_by_frame[image, seconds].append((line, row))
    for (image, seconds), rows in rows_by_frame.items():
        yield Label(image, file, partial(table.read_annotation, rows), seconds)


@dataclass
class _Table:
    rows: list[Row]
    layout: tuple[str, ...]  # the four columns of a box
    names: ClassNames

    def read_annotation(self, rows: list[Row], size_wh: Size) -> Annotation:
        """Return the boxes of `rows`. A class with no box is a tag, and a row with neither marks a negative."""
        shapes, tags = [], []
        scale = size_wh * 2 if self.has_fractions else (1, 1, 1, 1)
        for line, row in rows:
            if not any(map(row.get, self.layout)):
                tags += [self._get_class_name(row)] if row.get("class") else []
                continue
            with wrap_label_errors(location := f"line {line}"):
                if "" in row:
                    raise ValueError("more cells than the header has; a decimal comma needs quotes, or semicolons")
                for cell in map(row.get, self.layout) if self._may_group_digits and max(size_wh) >= 1000 else ():
                    if _GROUPED_NUMBER.fullmatch(cell or ""):
                        raise ValueError(f"{cell} may be thousands or a decimal; save it without a thousands separator")
                x, y, third, fourth = (parse_number(row[key]) * s for key, s in zip(self.layout, scale, strict=True))
                if row.get("class") == "":
                    raise KeyError("class")
            if self.layout[0] == "cx":
                x, y = x - third / 2, y - fourth / 2
            xyxy = (x, y, third, fourth) if self.layout == _CORNERS else (x, y, x + third, y + fourth)
            shapes.append(create_box_shape(self._get_class_name(row), xyxy, location))
        row = rows[0][1]
        label_size_wh = parse_size(row.get("imagewidth"), row.get("imageheight"))
        if "width" not in self.layout:
            label_size_wh = label_size_wh or parse_size(row.get("width"), row.get("height"))
        return Annotation(shapes, self._class_names, None if self.has_fractions else label_size_wh, tags=tags)

    @cached_property
    def has_fractions(self) -> bool:
        """Whether every coordinate is at most 1, which no boxes in pixels are."""
        cells = (row.get(column, "").replace(",", ".") for _, row in self.rows for column in self.layout)
        return all(float(cell) <= _MAX_FRACTION for cell in cells if cell.replace(".", "", 1).isdecimal())

    @cached_property
    def _may_group_digits(self) -> bool:
        """Whether some coordinates look like 1,234 or 1.234, and no other has a separator."""
        cells = {row.get(column, "") for _, row in self.rows for column in self.layout}
        separated = [cell for cell in cells if "." in cell or "," in cell]
        return bool(separated) and all(map(_GROUPED_NUMBER.fullmatch, separated))

    @cached_property
    def _class_names(self) -> set[str]:
        rows = {row.get("class"): row for _, row in self.rows if row.get("class") or any(map(row.get, self.layout))}
        return {self._get_class_name(row) for name, row in rows.items() if name != ""}

    def _get_class_name(self, row: dict[str, str]) -> str:
        name = row.get("class", "0")
        digits = name.removesuffix(".0").removesuffix(",0")
        return self.names.get_name(int(digits)) if digits.isdecimal() and len(digits) < 10 else name
