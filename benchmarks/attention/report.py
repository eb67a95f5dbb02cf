"""Turn rows into a table and a chart."""

import csv
from pathlib import Path

from .measure import OURS
from .peers import PEERS

FIELDS = ["case", "target", "pass", "compiled", "contender", "status", "ms", "steps", "peak_mib", "error", "hardware"]
NAMES = {"op": "`joint_attention`", "module": "`JointFusion`"}


def compare(rows: list[dict]) -> dict[str, dict[str, tuple[float | None, dict | None]]]:
    """By column and case: our time, and the row of the fastest exact peer."""
    columns: dict = {}
    for row in rows:
        title = f"{NAMES[row['target']]}, {row['pass']}{', compiled' if row['compiled'] else ''}"
        ours, best = columns.setdefault(title, {}).get(row["case"], (None, None))
        if row["status"] == "ok" and row["contender"] == OURS:
            ours = row["ms"]
        elif row["status"] == "ok" and row["contender"] in PEERS and row["error"] is not None:
            best = row if best is None or row["ms"] < best["ms"] else best
        columns[title][row["case"]] = ours, best
    return columns


def table(rows: list[dict]) -> str:
    def cell(ours: float | None, best: dict | None) -> str:
        if ours is None:
            return "no result"
        time = f"{ours:,.0f} ms" if ours >= 100 else f"{ours:.3g} ms"
        return f"no peer ({time})" if best is None else f"**{best['ms'] / ours:.2f}x** ({time})"

    columns = compare(rows)
    lines = [["Shape", *columns], ["---"] * (len(columns) + 1)]
    for case in dict.fromkeys(row["case"] for row in rows):
        lines.append([case, *(cell(*column.get(case, (None, None))) for column in columns.values())])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def write(rows: list[dict], stem: Path) -> None:
    from matplotlib.figure import Figure

    stem.parent.mkdir(parents=True, exist_ok=True)
    with stem.with_suffix(".csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, FIELDS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(row | {"error": row.get("error") and f"{row['error']:.1e}"} for row in rows)
    stem.with_suffix(".md").write_text(table(rows))

    columns, cases = compare(rows), list(dict.fromkeys(row["case"] for row in rows))
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(columns)
    for index, (title, column) in enumerate(columns.items()):
        ratios = {cases.index(case): best["ms"] / ours for case, (ours, best) in column.items() if ours and best}
        axes.bar(
            [x - 0.4 + (index + 0.5) * width for x in ratios], ratios.values(), width, label=title.replace("`", "")
        )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xticks=range(len(cases)), xticklabels=cases, ylabel="times the fastest exact peer")
    axes.set_title(rows[0]["hardware"], fontsize="medium")
    axes.legend(frameon=False, fontsize="small")
    figure.savefig(stem.with_suffix(".png"), dpi=110)
