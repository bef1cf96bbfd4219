"""Runs pipeline stages on threads, with bounded queues."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

Item = TypeVar("Item")
Output = TypeVar("Output")

READER_COUNT = 2  # threads that decode a dataset's images and labels ahead of the network


def map_concurrently(
    function: Callable[[Item], Output], items: Iterable[Item], worker_count: int
) -> Generator[Output]:
    """Yield `function(item)` for each of `items`, in order, computed on `worker_count` threads.

    At most `worker_count + 2` items are in flight, so `items` may be infinite. An exception from
    `function` is raised in place of its result. Closing the generator cancels the queued calls
    and waits for the running ones.
    """
    executor = ThreadPoolExecutor(worker_count, "fcdn-infer")
    pending: deque[Future[Output]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > worker_count + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


@contextmanager
def defer_exception(items: Iterable[Item]) -> Iterator[Iterator[Item]]:
    """Yield an iterator over `items` that defers their exception to the end of the `with` block.

    If `items` raises, the iterator stops normally, so that later stages drain their queues.
    """
    exceptions: list[Exception] = []

    def iterate_until_exception() -> Iterator[Item]:
        try:
            yield from items
        except Exception as error:
            exceptions.append(error)

    yield iterate_until_exception()
    if exceptions:
        raise exceptions[0]


class Worker:
    """Runs calls in submission order on one background thread.

    Args:
        max_pending: The number of unfinished calls above which `put` blocks.
    """

    def __init__(self, max_pending: int) -> None:
        self._executor = ThreadPoolExecutor(1, "fcdn-sink")
        self._max_pending = max_pending
        self._pending: deque[Future[None]] = deque()

    def submit(self, function: Callable[..., None], *arguments: Any) -> None:
        """Queue `function(*arguments)`, and raise the exception of a call that has failed."""
        pending = self._pending
        pending.append(self._executor.submit(function, *arguments))
        while len(pending) > self._max_pending or (pending and pending[0].done()):
            pending.popleft().result()

    def close(self) -> None:
        """Wait for all queued calls, and raise the first exception that `put` has not raised."""
        self._executor.shutdown()
        while self._pending:
            self._pending.popleft().result()


def count_usable_cores() -> int:
    """Return the number of logical CPUs that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
