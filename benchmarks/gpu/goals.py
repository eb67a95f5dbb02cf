"""Time the kernels beside their peers, and hold the leads against the goals."""

import csv
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.attention import report

# The lead over the fastest exact peer in the same run.
GOALS = {"10 s x 32": 1.3, "60 s x 8": 2, "ragged x 32": 3, "600 s": 4, "3600 s": 15}
SHORT, LONG = list(GOALS)[:3], list(GOALS)[3:]
# The most telling first. In the module at an hour, the peers and the check in float64 take the longest by far.
RUNS = {
    "op": ("op", "eager", SHORT + LONG),
    "module": ("module", "eager", SHORT),
    "op-compiled": ("op", "compiled", SHORT + LONG),
    "module-compiled": ("module", "compiled", SHORT),
    "module-long": ("module", "eager", LONG),
}
COMMAND = [sys.executable, "-m", "benchmarks.attention", "gpu", "--seconds", "0.5"]


def time_all(folder: Path, deadline: float) -> tuple[list[dict], list[str]]:
    """Return the rows that were timed by the deadline, and the failures. Each run is a process, to load new tiles."""
    folder.mkdir(parents=True, exist_ok=True)
    rows, failures = [], []
    for name, (target, mode, cases) in RUNS.items():
        results = folder / f"{name}.csv"
        results.unlink(missing_ok=True)
        if (left := deadline - time.monotonic()) <= 0:
            continue
        options = ["--targets", target, "--modes", mode, "--cases", *cases, "--out", str(folder / name)]
        try:
            if subprocess.run([*COMMAND, *options], timeout=left).returncode:
                failures.append(f"The run {name!r} failed.")
        except subprocess.TimeoutExpired:
            pass  # it has written the cases that it finished
        if results.exists():
            rows += map(_typed, csv.DictReader(results.read_text().splitlines()))
    return rows, failures


def table(rows: list[dict]) -> str:
    def cell(goal: float, ours: float | None, best: dict | None) -> str:
        if ours is None or best is None:
            return "not timed" if ours is None else "no peer"
        lead = best["ms"] / ours
        return f"{lead:.2f}x {best['contender']}: {'met' if lead >= goal else 'MISSED'}"

    columns = report.compare(rows) or {"Lead": {}}
    lines = [["Shape", "Goal", *columns], ["---"] * (len(columns) + 2)]
    for case, goal in GOALS.items():
        lines.append([case, f"{goal}x", *(cell(goal, *column.get(case, (None, None))) for column in columns.values())])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _typed(row: dict) -> dict:
    numbers = {name: float(row[name]) if row[name] else None for name in ("ms", "error")}
    return row | numbers | {"compiled": row["compiled"] == "True"}
