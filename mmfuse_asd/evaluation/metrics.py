"""Figures of merit for per-frame scores."""

import numpy as np
from numpy.typing import ArrayLike

from mmfuse_asd.errors import InputError
from mmfuse_asd.results.track import THRESHOLD


def average_precision(labels: ArrayLike, scores: ArrayLike) -> float:
    """Return the official AVA-ActiveSpeaker "mAP", as a fraction.

    All rows are pooled and ranked by falling score; tied rows keep their order. Each precision is raised to the
    largest at its rank or later, and the result is the mean of those over the positive rows.

    Args:
        labels: ``[N]``, 1 for audible speech and 0 otherwise. Both must occur.
        scores: ``[N]``, finite.
    """
    positive, values = _checked(labels, scores)
    positive = positive[np.argsort(-values, kind="stable")]
    precision = np.cumsum(positive) / np.arange(1, len(positive) + 1)
    return float(np.maximum.accumulate(precision[::-1])[::-1][positive].mean())


def roc_auc(labels: ArrayLike, scores: ArrayLike) -> float:
    """Return the chance that a positive row outscores a negative one, a tie counting half."""
    positive, values = _checked(labels, scores)
    negatives, positives = np.sort(values[~positive]), np.sort(values[positive])
    beaten = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))


def balanced_accuracy(labels: ArrayLike, scores: ArrayLike) -> float:
    """Return the mean of the two classes' accuracies at the threshold 0.5."""
    positive, values = _checked(labels, scores)
    return float(((values[positive] >= THRESHOLD).mean() + (values[~positive] < THRESHOLD).mean()) / 2)


def has_both_classes(labels: np.ndarray) -> bool:
    """Say whether the metrics are defined for these labels."""
    return bool(labels.any() and not labels.all())


def require_both_classes(labels: np.ndarray, what: str = "rows") -> None:
    """Raise unless the metrics are defined for these labels."""
    if not has_both_classes(labels):
        speaking = np.count_nonzero(labels)
        raise InputError(f"{speaking} of the {len(labels)} labelled {what} are speaking; scoring needs both classes")


def _checked(labels: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    labels, scores = np.asarray(labels), np.asarray(scores, np.float64)
    if labels.ndim != 1 or labels.shape != scores.shape:
        raise InputError(f"labels {labels.shape} and scores {scores.shape} must be one-dimensional and equally long")
    if not ((labels == 0) | (labels == 1)).all():
        raise InputError("labels must be 0 or 1; leave unlabelled rows out")
    if not np.isfinite(scores).all():
        raise InputError(f"{np.count_nonzero(~np.isfinite(scores))} of {len(scores)} scores are not finite")
    require_both_classes(labels)
    return labels == 1, scores
