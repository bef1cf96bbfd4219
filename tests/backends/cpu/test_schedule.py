"""Tests of the order of the work items."""

import numpy as np
import pytest

from fcdn_edge.backends.cpu import backend as cpu_backend
from fcdn_edge.backends.cpu.isa import ISAS
from fcdn_edge.backends.cpu.partitioning import Partitioner
from fcdn_edge.backends.cpu.schedule import Schedule, build_schedule
from fcdn_edge.types import Size
from tests.helpers import build_integer_plan, generate_random_case, infer_with_numpy


@pytest.mark.parametrize("seed", range(4))
def test_queues_do_not_deadlock_for_any_thread_count(seed):
    plan = build_integer_plan(*generate_random_case(seed))
    for thread_count, height in [(1, 33), (2, 47), (3, 101), (6, 250), (16, 90), (64, 360)]:
        tasks = Partitioner(plan, ISAS["avx2"], thread_count).create_tasks(Size(40, height))
        item_rows = [task.item_rows for task in tasks]
        items, dependencies, queues = build_schedule(plan, item_rows, thread_count)
        flags = np.arange(len(items) + 1) == 0
        while not flags.all():
            previous_flag_count = flags.sum()
            for queue in queues:
                while queue[0] < queue[1]:
                    start, stop = items[queue[0], 2:]
                    if not flags[dependencies[start:stop]].all():
                        break
                    queue[0] += 1
                    flags[queue[0]] = True
            assert flags.sum() > previous_flag_count


@pytest.mark.parametrize("seed", [0, 3, 103, 104])
def test_mask_equals_reference_in_any_order_that_the_dependencies_allow(seed):
    weights, frame = generate_random_case(seed)
    plan = build_integer_plan(weights, frame)
    backend = cpu_backend.CpuBackend(plan, Size.from_image(frame), threads=1)
    items, dependencies, queues = backend.schedule
    rng = np.random.default_rng(seed)
    flags = np.arange(len(items) + 1) == 0
    order = []
    while not flags.all():
        pending = rng.permutation(np.flatnonzero(~flags[1:]))
        ready = (index for index in pending if flags[dependencies[slice(*items[index, 2:])]].all())
        order.append(max(ready, key=lambda index: items[index, 0]))  # the last step that can run
        flags[1 + order[-1]] = True
    backend.schedule = Schedule(items[order], np.zeros_like(dependencies), queues)
    assert (backend.infer(frame)["mask"] == infer_with_numpy(plan, frame)).all()
