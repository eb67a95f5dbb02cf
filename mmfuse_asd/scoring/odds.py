"""Probabilities to log-odds, and back."""

import numpy as np


def log_odds(probabilities: np.ndarray) -> np.ndarray:
    clipped = probabilities.astype(float).clip(1e-7, 1 - 1e-7)
    return np.log(clipped / (1 - clipped))


def sigmoid(values: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-values))
