"""Fitting a model's probabilities to data that it was not trained on."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import logit


def fit_calibration(labels: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """Return the scale and offset of the log-odds that fit the labels best when both classes weigh the same."""
    odds = logit(scores.clip(1e-7, 1 - 1e-7))

    def loss(fit: np.ndarray) -> float:
        fitted = fit[0] * odds + fit[1]
        misfit = np.logaddexp(0, -fitted[labels == 1]).mean() + np.logaddexp(0, fitted[labels == 0]).mean()
        # The pull towards no change keeps the fit finite when the classes do not overlap.
        return misfit + 1e-3 * np.square(fit - [1, 0]).sum()

    scale, offset = minimize(loss, [1.0, 0.0], bounds=[(0.05, None), (None, None)]).x
    return float(scale), float(offset)
