"""Draws the ratios of a run: `python -m benchmarks.chart FIGURES_JSON CHART_SVG`."""

import json
import sys
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks.report import rows

_WON, _LOST = "#2166ac", "#d6604d"
_TICKS = [0.1, 0.3, 1, 3, 10, 30, 100, 300]


def main(figures: str, chart: str) -> None:
    """Draw a bar from the better peer to us for each row, and a mark at its floor."""
    outcomes = json.loads(Path(figures).read_text())["outcomes"]
    drawn = [(row, ratio) for row in rows(outcomes) if (ratio := row.ratio(row.ours))]
    figure = Figure(figsize=(9, 1 + 0.27 * len(drawn)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="times better than the better peer")
    for place, (row, ratio) in enumerate(drawn):
        axes.barh(place, ratio - 1, left=1, color=_WON if ratio >= 1 else _LOST)
        if floor := row.ratio(row.case.floor_of(row.ours)):
            marks = axes.plot(floor, place, "k|", markersize=11)
            axes.legend(marks, ["the floor"], loc="lower right")
    titles = [f"{row.title.replace('`', '')}: {ratio:.3g}x" for row, ratio in drawn]
    axes.set_yticks(range(len(drawn)), titles, fontsize=9)
    axes.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS])
    axes.set_ylim(len(drawn) - 0.3, -0.7)
    axes.axvline(1, color="black", linewidth=0.8)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "actormesh"}):
        figure.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
