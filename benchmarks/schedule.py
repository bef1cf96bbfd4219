"""Estimates how busy the cpu backend keeps more threads than this machine has cores.

Each work item is timed on one core, and the driver's policy is then simulated with those times.
The estimate includes waiting for dependencies, but not memory bandwidth or cache transfers.
"""

import argparse
import ctypes
import heapq
import json
import time
from unittest import mock

import numpy as np

from fcdn_edge.backends.cpu import backend as cpu_backend
from fcdn_edge.model.resolver import BUNDLED_MODELS
from fcdn_edge.runtime.loading import load_model
from fcdn_edge.synthetic.scene import StreetScene
from fcdn_edge.types import Size

ROUND_COUNT = 3


def measure_item_seconds(backend):
    """Return the shortest time of each item of the backend's schedule, run on this thread."""
    backend.infer(StreetScene(0).render(0, backend.size)[0])
    (workspace,) = backend._idle_workspaces
    kernel_type = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)
    calls = [(kernel_type(kernel), arguments) for kernel, arguments in workspace.steps.tolist()]
    items = backend.schedule.items
    scratch = workspace.scratch.ctypes.data
    seconds = np.full(len(items), np.inf)
    for index in np.tile(np.lexsort((items[:, 1], items[:, 0])), ROUND_COUNT).tolist():
        step_index, index_in_step = items[index, :2].tolist()
        kernel, arguments = calls[step_index]
        start_time = time.perf_counter()
        kernel(arguments, index_in_step, scratch)
        seconds[index] = min(seconds[index], time.perf_counter() - start_time)
    return seconds


def simulate_frame(schedule, item_seconds):
    """Return the duration of a frame with one thread per queue of `schedule`."""
    heads, stops = schedule.queues[:, :2].T.tolist()
    thread_count = len(heads)
    flags = np.arange(len(schedule.items) + 1) == 0

    def claim_item(thread_index):
        for queue_index in np.roll(range(thread_count), -thread_index):
            index = heads[queue_index]
            if index < stops[queue_index]:
                start, stop = schedule.items[index, 2:]
                if flags[schedule.dependencies[start:stop]].all():
                    heads[queue_index] += 1
                    return index
        return None

    now = 0.0
    idle_threads = list(range(thread_count))
    completions = []  # (time, thread index, item index)
    while not flags.all():
        while idle_threads and (index := claim_item(idle_threads[-1])) is not None:
            heapq.heappush(completions, (now + item_seconds[index], idle_threads.pop(), index))
        now, thread_index, index = heapq.heappop(completions)
        flags[1 + index] = True
        idle_threads.append(thread_index)
    return now


def main():
    """Print each model's estimated speedup over one thread, by thread count."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(BUNDLED_MODELS))
    parser.add_argument("--threads", nargs="+", type=int, default=[2, 4, 8, 16])
    parser.add_argument("--size", default="544x304")
    arguments = parser.parse_args()
    size = Size(*map(int, arguments.size.split("x")))
    for name in arguments.models:
        plan = load_model(name, "int8").plan
        seconds = {}
        for thread_count in [1, *arguments.threads]:
            with mock.patch.object(cpu_backend, "count_usable_cores", return_value=thread_count):
                backend = cpu_backend.CpuBackend(plan, size)
            item_seconds = measure_item_seconds(backend)
            seconds[thread_count] = (
                item_seconds.sum(),
                simulate_frame(backend.schedule, item_seconds),
            )
            backend.close()
        serial_seconds = seconds[1][0]
        results = {
            thread_count: {
                "speedup": round(serial_seconds / duration, 1),
                "idle_percent": round(100 - 100 * total / duration / thread_count),
            }
            for thread_count, (total, duration) in seconds.items()
        }
        print(json.dumps({"model": name, "threads": results}), flush=True)


if __name__ == "__main__":
    main()
