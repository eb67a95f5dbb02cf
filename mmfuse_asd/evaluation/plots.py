"""Plots of the missing-input protocol, after the paper's figures 4 to 6."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure

_DROP = "mAP intact - mAP missing (points)"
# For each plot: the pattern, the column and the name of its axis.
_PLOTS = {
    "scattered": ("scattered", "drop", _DROP),
    "continuous": ("continuous", "drop", _DROP),
    "gain": ("continuous", "gain", "Modality-dropout gain (mAP points)"),
}
_RATIOS = {"scattered": "Frames missing (%)", "continuous": "Length of a hole (% of the track)"}


def plot_robustness(tables: Mapping[str, pd.DataFrame]) -> dict[str, Figure]:
    """Return the plots ``scattered``, ``continuous`` and, if there was a baseline, ``gain``.

    Args:
        tables: The result of ``robustness`` for each data set. Each gets a panel, with a line for each removal.
    """
    figures = {}
    for name, (pattern, column, axis) in _PLOTS.items():
        if any(column not in table for table in tables.values()):
            continue
        figure = figures[name] = Figure(figsize=(1 + 3.6 * len(tables), 3.6), dpi=150, layout="constrained")
        panels = figure.subplots(1, len(tables), sharey=True, squeeze=False)[0]
        for panel, (title, table) in zip(panels, tables.items(), strict=True):
            lines = table[table["pattern"] == pattern].groupby("removed", sort=False)
            for (removed, line), marker in zip(lines, "os^D", strict=False):
                panel.plot(
                    [f"{100 * ratio:.0f}" for ratio in line["ratio"]], 100 * line[column], marker=marker, label=removed
                )
            panel.axhline(0, color="0.5", linewidth=0.8)
            panel.grid(alpha=0.3)
            panel.set_title(title, parse_math=False)
            panel.set_xlabel(_RATIOS[pattern])
        panels[0].set_ylabel(axis)
        panels[0].legend(title="Removed")
    return figures
