"""Stretches of time, as lists of start and end in seconds."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence

Span = tuple[float, float]


def joined(spans: Iterable[Span], pause: float = 1e-5) -> list[Span]:
    """Return the spans in time order, with those joined that overlap or lie less than ``pause`` apart."""
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start - result[-1][1] < pause:
            start, earlier_end = result.pop()
            end = max(end, earlier_end)
        result.append((start, end))
    return result


def within(spans: Iterable[Span], others: Sequence[Span]) -> list[Span]:
    """Return the parts of the spans that lie in the others, which must be in order and apart."""
    parts = []
    for start, end in spans:
        index = bisect_right(others, start, key=lambda span: span[1])
        while index < len(others) and others[index][0] < end:
            parts.append((max(start, others[index][0]), min(end, others[index][1])))
            index += 1
    return [(start, end) for start, end in parts if end - start > 1e-5]


def without(spans: Iterable[Span], others: Iterable[Span]) -> list[Span]:
    """Return the parts of the spans that lie in none of the others."""
    edges = [-math.inf, *(edge for span in joined(others) for edge in span), math.inf]
    return within(spans, list(zip(edges[::2], edges[1::2], strict=True)))


def length(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in spans)
