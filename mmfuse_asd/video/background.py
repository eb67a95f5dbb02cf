"""Overlapping the stages of a pipeline."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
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
