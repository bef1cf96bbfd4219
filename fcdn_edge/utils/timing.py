"""Measures the duration of pipeline stages and the latency of calls."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager


class StageTimer:
    """Accumulates in `seconds` the time spent in each named stage, summed over threads."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._lock = threading.Lock()

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        """Add the duration of the `with` block to `seconds[stage]`, unless the block raises."""
        start_time = time.perf_counter()
        yield
        with self._lock:
            self.seconds[stage] += time.perf_counter() - start_time


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], min_rounds: int, min_seconds: float = 0
) -> dict[str, list[float]]:
    """Time several callables alternately, so that changes in system load affect them equally.

    Args:
        calls: The callables, by name. One round calls each of them once.
        min_rounds: The minimum number of timed rounds. An untimed warm-up round precedes them.
        min_seconds: The minimum sum of all timed durations.

    Returns:
        For each name, the duration in seconds of its call in each timed round.
    """
    durations: dict[str, list[float]] = {name: [] for name in calls}
    round_count = 0
    while (
        round_count <= min_rounds
        or sum(sum(values[1:]) for values in durations.values()) < min_seconds
    ):
        for name, call in calls.items():
            if len(calls) > 2:
                time.sleep(0.02)  # lets the previous runtime's threads stop spin-waiting
            start_time = time.perf_counter()
            call()
            durations[name].append(time.perf_counter() - start_time)
        round_count += 1
    return {name: values[1:] for name, values in durations.items()}
