"""Predict death in hospital on PhysioNet 2012, with JointFusion and with boosted trees. See docs/physionet.md.

python benchmarks/physionet.py DATA
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from physionet_data import Records, read_records, read_splits
from physionet_model import Ensemble
from physionet_trees import Trees
from sklearn.metrics import average_precision_score, roc_auc_score

DRAWS = 3  # of the half of the variables that is withheld


def score(method: Ensemble | Trees, records: Records) -> pd.Series:
    died, risk = records.stays.died, method.risk(records)
    return pd.Series({"AUROC": roc_auc_score(died, risk), "AUPRC": average_precision_score(died, risk)})


def compare(train: Records, test: Records, size: int, seed: int) -> pd.DataFrame:
    """Return a row of figures for each task and method."""
    torch.manual_seed(seed)
    fusion, trees = Ensemble(train, size), Trees(train)
    rows = [("death", "fusion", score(fusion, test)), ("death", "trees", score(trees, test))]

    methods = {"fusion": fusion, "trees": trees, "trees, trained with gaps": Trees(train, copies=2)}
    variables, random = fusion.tables.readings.columns, np.random.default_rng(seed)
    for _ in range(DRAWS):
        withheld = random.choice(variables, len(variables) // 2, replace=False)
        methods["trees, trained on the rest"] = Trees(train.without(withheld))
        rows += [("half withheld", name, score(method, test.without(withheld))) for name, method in methods.items()]

    errors = zip(("fusion", "last value"), fusion.forecast_errors(test), strict=True)
    rows += [("forecast", name, {"RMSE": error}) for name, error in errors]
    return mean(pd.DataFrame([{"task": task, "method": name, **figures} for task, name, figures in rows]))


def mean(figures: pd.DataFrame) -> pd.DataFrame:
    return figures.groupby(["task", "method"], sort=False).mean()


def show(title: str, figures: pd.DataFrame) -> None:
    print(title, figures.to_string(float_format="{:.4f}".format, na_rep=""), "", sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of set-*.tar.gz, Outcomes-*.txt and splits.csv")
    parser.add_argument("--size", type=int, default=5, help="the ensemble has three times this many models")
    parser.add_argument("--part", choices=["val", "test"], default="test", help="the part to score; tune on val")
    options = parser.parse_args()
    if options.size < 1:
        parser.error("--size must be at least 1")
    try:
        records = read_records(options.data)
        splits = read_splits(options.data / "splits.csv", records.stays.stay)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    results = []
    for seed, (name, parts) in enumerate(splits.items()):
        wall, cpu = time.perf_counter(), time.process_time()
        train, test = (records.of(parts.index[parts == part]) for part in ("train", options.part))
        results.append(compare(train, test, options.size, seed))
        show(f"{name}: {time.perf_counter() - wall:.0f} s, {time.process_time() - cpu:.0f} s of CPU", results[-1])
    means = mean(pd.concat(results))
    show(f"Mean of {len(results)} splits", means)
    print(f"fusion {means.AUROC['death', 'fusion']:.3f} trees {means.AUROC['death', 'trees']:.3f}")


if __name__ == "__main__":
    main()
