"""Threads for a pipeline whose heavy steps all release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_END: Any = object()


def run_ahead(items: Generator[T, None, None], count: int) -> Generator[T, None, None]:
    """Yield the items while a thread prepares up to ``count`` more. Closing this stops the thread."""
    pool = ThreadPoolExecutor(1)
    try:
        pending = deque(pool.submit(next, items, _END) for _ in range(count))
        while (item := pending.popleft().result()) is not _END:
            pending.append(pool.submit(next, items, _END))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
        items.close()


def side_by_side(function: Callable[[T], R], items: Sequence[T]) -> list[tuple[T, R]]:
    """Return each item with its result. One or two are done in turn: handing them over costs more than it saves."""
    results = map(function, items) if len(items) < 3 else _pool(os.getpid()).map(function, items)
    return list(zip(items, results, strict=True))


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return one pool for each process, because a fork inherits no threads. Beyond four, they wait for the GIL."""
    return ThreadPoolExecutor(min(4, os.cpu_count() or 1))
