"""The plot of fires detected against false alerts per camera-day."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fire_core.watching.scoring import DEADLINES, MAX_CURVE_RATE

_COLOURS = ("#d55e00", "#0072b2", "#009e73")


def write_curve_plot(
    curve: Sequence[Mapping[str, Any]], title: str, file: Path, operating_point: Mapping[str, Any] | None = None
) -> None:
    """Plot the result of `compute_curve`, which needs negative footage. `operating_point` is a summary to mark."""
    figure = Figure(figsize=(7.5, 4.8), layout="constrained")
    axes, rate_key = figure.subplots(), "false_alerts_per_camera_day"
    fire_count, days = curve[0]["fires"], curve[0]["camera_days"]
    # Events merge at very low thresholds, so the rate falls again; those points are no operating points.
    rates = np.array([point[rate_key] for point in curve])
    points = [point for point, peak in zip(curve, np.maximum.accumulate(rates), strict=True) if point[rate_key] == peak]
    points = list({point[rate_key]: point for point in points}.values())  # the lowest threshold for each rate
    x = [point[rate_key] for point in points]
    for deadline, colour in zip(map(str, DEADLINES), _COLOURS, strict=True):
        lower, upper = np.transpose([point["intervals"]["detected_within"][deadline] for point in points])
        y = [point["detected_within"][deadline] for point in points]
        axes.plot(x, y, ".-", color=colour, label=f"within {int(deadline) // 60} minutes", drawstyle="steps-post")
        axes.fill_between(x, lower, upper, color=colour, step="post", alpha=0.12, linewidth=0)
        if operating_point:
            rate, count = operating_point[rate_key], operating_point["detected_within"][deadline]
            errors = np.abs(np.array(operating_point["intervals"][rate_key]) - rate)[:, None]
            axes.errorbar(
                rate,
                count,
                xerr=errors,
                fmt="o",
                color=colour,
                ecolor="grey",
                elinewidth=0.8,
                markeredgecolor="black",
                capsize=3,
                zorder=3,
            )
    if operating_point:
        axes.plot([], [], "o", color="white", markeredgecolor="black", label="at the alert thresholds")
    axes.set_xscale("symlog", linthresh=1, linscale=0.5)
    ticks = [0, 1, 2, 5, 10, 20, 50, 100, 200, 500]
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    max_rate = max(MAX_CURVE_RATE, 1.2 * operating_point[rate_key] if operating_point else 0)
    axes.set(xlim=(-0.1, max_rate), ylim=(-0.02 * fire_count, max(1, 1.02 * fire_count)))
    axes.set_xlabel(f"False alerts per camera-day (measured on {days:.2f} camera-days; one alert adds {1 / days:.3g})")
    axes.set_ylabel(f"Fires detected, of {fire_count}")
    axes.set_title(f"{title}, with 95% intervals", parse_math=False)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize="small", columnspacing=1)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=120)
