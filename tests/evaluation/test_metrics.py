import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from mmfuse_asd.errors import InputError
from mmfuse_asd.evaluation.metrics import average_precision, balanced_accuracy, roc_auc

ROWS = st.lists(st.tuples(st.integers(0, 1), st.integers(0, 6)), min_size=2, max_size=30)


@pytest.mark.parametrize(
    ("labels", "scores", "official"),
    [
        ([1, 0, 0, 1, 1, 0], [6, 5, 4, 3, 2, 1], "0.733333"),
        ([0, 1, 1], [3, 2, 1], "0.666667"),
        ([1, 1, 0, 0], [1, 1, 1, 1], "1.000000"),
        ([0, 0, 1, 1], [1, 1, 1, 1], "0.500000"),
    ],
)
def test_average_precision_gives_the_official_scripts_digits(labels, scores, official):
    assert f"{average_precision(labels, scores):.6f}" == official


@given(ROWS)
def test_metrics_equal_their_definitions(rows):
    labels, scores = zip(*rows, strict=True)
    assume(0 < sum(labels) < len(labels))
    ranked = [label for label, _ in sorted(rows, key=lambda row: -row[1])]
    precisions = [sum(ranked[: rank + 1]) / (rank + 1) for rank in range(len(ranked))]
    envelope = [max(precisions[rank:]) for rank, label in enumerate(ranked) if label]
    assert average_precision(labels, scores) == pytest.approx(np.mean(envelope), abs=1e-12)
    pairs = [(np.sign(a - b) + 1) / 2 for first, a in rows if first for second, b in rows if not second]
    assert roc_auc(labels, scores) == pytest.approx(np.mean(pairs), abs=1e-12)


def test_balanced_accuracy_weighs_the_classes_equally():
    assert balanced_accuracy([1, 0, 0, 0, 0], [0.9, 0.1, 0.6, 0.7, 0.8]) == 0.625


@pytest.mark.parametrize(
    ("labels", "scores", "cause"),
    [
        ([1, 1], [0.1, 0.2], "both classes"),
        ([0, 0], [0.1, 0.2], "both classes"),
        ([], [], "both classes"),
        ([0, 1, -1], [0.1, 0.2, 0.3], "0 or 1"),
        ([0, 1], [0.1, np.nan], "not finite"),
        ([0, 1], [0.1], "equally long"),
    ],
)
def test_undefined_figures_are_errors(labels, scores, cause):
    with pytest.raises(InputError, match=cause):
        average_precision(labels, scores)
