"""Plots accuracy against latency, with a panel for each test set."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fire_core.storage import open_atomic
from pipelines.promotion.leaderboard import LeaderboardRow, describe_test_set

MAX_PANELS, COLUMNS = 6, 3


def write_plot(groups: list[list[LeaderboardRow]], file: Path) -> None:
    """Write panels for the champion's test set and the newest other ones."""
    champion_first = sorted(groups, key=lambda group: not any(row.champion for row in group))
    plotted = [group for group in groups if group in champion_first[:MAX_PANELS]]
    columns, rows = min(len(plotted), COLUMNS), -(-len(plotted) // COLUMNS)
    figure = Figure(figsize=(1.5 + 4.2 * columns, 0.6 + 3.8 * rows), layout="constrained")
    slowest = max(row.latency_ms or 1 for group in plotted for row in group)
    for index, group in enumerate(plotted, 1):
        axes = figure.add_subplot(rows, columns, index, xlabel="latency, ms", ylabel="test mAP50")
        axes.set(title=describe_test_set(group), xlim=(0, 1.15 * slowest), ylim=(0, 1.03))
        _draw_panel(axes, group)
    note = "Bars are 95% intervals. The star is the champion."
    if len(groups) > 1:
        note += " Compare within a panel only."
    if len(groups) > len(plotted):
        note += f" Older test sets left out: {len(groups) - len(plotted)}."
    figure.supxlabel(note, fontsize=9)
    with open_atomic(file) as output:
        figure.savefig(output, format=file.suffix[1:].lower(), dpi=110)


def _draw_panel(axes: Axes, group: list[LeaderboardRow]) -> None:
    for index, row in enumerate(group):
        map50, low, high = (row.scores[key] for key in ("map50", "map50_low", "map50_high"))
        if map50 is None or row.latency_ms is None:
            continue
        marker, size = ("*", 15) if row.champion else ("os^D"[index // 10 % 4], 7)  # there are ten colours
        (point,) = axes.plot(row.latency_ms, map50, marker, markersize=size, label=row.name)
        if low is not None and high is not None:
            axes.vlines(row.latency_ms, low, high, color=point.get_color(), alpha=0.5)
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend(fontsize=8, ncols=1 + len(group) // 10)
