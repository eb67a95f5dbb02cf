"""The baseline for PhysioNet 2012: boosted trees on eight summaries of each variable."""

import numpy as np
import pandas as pd
from physionet_data import DESCRIPTORS, END, Records
from sklearn.ensemble import HistGradientBoostingClassifier

SETTINGS = {
    "learning_rate": 0.03,
    "max_iter": 400,
    "max_leaf_nodes": 16,
    "min_samples_leaf": 30,
    "max_features": 0.2,
    "l2_regularization": 5,
}


class Trees:
    """Trains on the stays, and on ``copies`` of them in which each variable is missing half of the time."""

    def __init__(self, train: Records, copies: int = 0) -> None:
        summaries = summarise(train).dropna(axis=1, how="all")
        self.columns = summaries.columns
        owners, variables = pd.factorize(self.columns.get_level_values("variable"))
        missing = np.random.default_rng(0).random((copies, len(summaries), len(variables))) < 0.5
        tables = [summaries, *(summaries.mask(hidden[:, owners]) for hidden in missing)]
        features = np.concatenate([with_descriptors(table, train) for table in tables])
        self.model = HistGradientBoostingClassifier(**SETTINGS, early_stopping=False, random_state=0)
        self.model.fit(features, np.tile(train.stays.died, len(tables)))

    def risk(self, records: Records) -> np.ndarray:
        """The log-odds of death for each of ``records.stays``."""
        return self.model.decision_function(with_descriptors(summarise(records).reindex(columns=self.columns), records))


def summarise(records: Records) -> pd.DataFrame:
    readings, keys = records.readings.sort_values("time", kind="stable"), ["stay", "variable"]
    whole = readings.groupby(keys, observed=True).value.agg(["min", "max", "mean", "first", "last", "count", "std"])
    recent = readings[readings.time >= END - pd.Timedelta("12h")].groupby(keys, observed=True).value.mean()
    return whole.assign(recent=recent).unstack().reindex(records.stays.stay)


def with_descriptors(summaries: pd.DataFrame, records: Records) -> np.ndarray:
    return np.hstack((summaries.to_numpy(float), records.stays[DESCRIPTORS].to_numpy(float)))
