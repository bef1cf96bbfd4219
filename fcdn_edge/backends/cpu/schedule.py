"""Orders the work items of a frame, and generates the work-stealing loop that runs them.

A work item is one step on a few rows. Each thread has a queue of the items in its horizontal
band of the frame, so features stay in the cache of the core that computed them. The steps of a
level advance through the band as a pipeline, a few rows apart. There are no barriers: a thread
whose next item has unfinished dependencies steals a ready item from another queue, so the frame
completes for any number of threads, at any speeds.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from fcdn_edge.backends.cpu.ir_builder import I32, I64, Emitter
from fcdn_edge.ir.plan import Plan, Step

MAX_SPIN_COUNT = 2000  # scans of the queues that find no ready item before the thread yields


class ItemRows(NamedTuple):
    """The source rows that each work item of a step reads, and the target rows that it writes.

    Each array is ascending, with one element per item. Stops are exclusive. `lag` is the number of
    rows by which an item follows its dependencies in a queue.
    """

    input_starts: np.ndarray
    input_stops: np.ndarray
    output_starts: np.ndarray
    output_stops: np.ndarray
    lag: int = 2


class Schedule(NamedTuple):
    """The work items of one frame, as the int64 arrays that the driver reads.

    Attributes:
        items: The queues' items, concatenated, as [item, 4]. Each is a step index, an index
            within the step, and the start and stop of its slice of `dependencies`.
        dependencies: Indices into a frame's completion flags. Flag 0 is always set, and flag
            `1 + index` is set when item `index` completes.
        queues: One cache line per thread, as [thread, 8], which begins with the index of the
            queue's next item and its stop index.
    """

    items: np.ndarray
    dependencies: np.ndarray
    queues: np.ndarray


def build_schedule(plan: Plan, item_rows: Sequence[ItemRows], thread_count: int) -> Schedule:
    """Return the schedule of `plan` with `thread_count` queues, given each step's `item_rows`."""
    # Until they are sorted, items are numbered by step. Item -1 stands for flag 0.
    item_counts = [len(rows.input_starts) for rows in item_rows]
    offsets = np.cumsum([0, *item_counts])
    required_items = [np.full((item_counts[0], 1), -1)]  # per step, as [item, dependency]
    for index in range(1, len(plan)):
        overlaps = [
            offsets[producer] + _find_overlapping_items(item_rows[producer], item_rows[index])
            for producer in _find_producers(plan, index)
        ]
        required_items.append(np.hstack(overlaps))
    bands, times = _assign_items(plan, item_rows, required_items, thread_count)
    order = np.lexsort((times, bands))

    flag_indices = np.r_[1 + order.argsort(), 0]
    dependencies = flag_indices[np.concatenate([required.ravel() for required in required_items])]
    dependency_counts = np.repeat([required.shape[1] for required in required_items], item_counts)
    stops = dependency_counts.cumsum()
    step_indices = np.repeat(np.arange(len(plan)), item_counts)
    indices_in_step = np.arange(len(order)) - offsets[step_indices]
    items = np.c_[step_indices, indices_in_step, stops - dependency_counts, stops]
    boundaries = np.searchsorted(bands[order], np.arange(thread_count + 1))
    queues = np.zeros((thread_count, 8), np.int64)
    queues[:, 0] = boundaries[:-1]
    queues[:, 1] = boundaries[1:]
    return Schedule(items[order], dependencies, queues)


def _assign_items(
    plan: Plan, item_rows: Sequence[ItemRows], required_items: list[np.ndarray], band_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each item's band, and its time, in which a step takes 1 to cross a band.

    Every item is later than its `required_items`, so queues in order of time cannot deadlock. A
    pipeline, which is a sequence of steps at one resolution, starts after the previous one.
    """
    item_count = sum(map(len, required_items))
    bands = np.zeros(item_count, np.int64)
    times = np.zeros(item_count + 1)  # The last element is that of item -1.
    start = 0
    pipelines = groupby(range(len(plan)), lambda index: _get_finest_level(plan[index]))
    for _, step_indices in pipelines:
        start_time = times.max()
        for index in step_indices:
            rows, required = item_rows[index], required_items[index]
            centers = (np.arange(len(required)) + 0.5) / len(required)
            step_bands, positions = np.divmod(centers * band_count, 1)
            # Adjacent bands run in opposite directions, so they reach their boundary together.
            positions = np.where(step_bands % 2, 1 - positions, positions)
            ready_times = times[required].max(1) + rows.lag * band_count / rows.output_stops[-1]
            stop = start + len(required)
            bands[start:stop] = step_bands
            times[start:stop] = np.maximum(start_time + positions, ready_times)
            start = stop
    return bands, times[:-1]


def _find_overlapping_items(producer: ItemRows, consumer: ItemRows) -> np.ndarray:
    """Return the items of `producer` whose rows each item of `consumer` reads, with repetitions."""
    last_indices = np.searchsorted(producer.output_starts, consumer.input_stops) - 1
    first_indices = np.searchsorted(producer.output_stops, consumer.input_starts, "right")
    offsets = np.arange((last_indices - first_indices).max() + 1)
    return np.minimum(first_indices[:, None] + offsets, last_indices[:, None])


def _get_finest_level(step: Step) -> int:
    """Return the level of the higher resolution among the source and target of `step`."""
    return max(0, min(step.source.level, step.target.level))


def _find_producers(plan: Plan, step_index: int) -> list[int]:
    """Return the indices of the earlier steps that step `step_index` must wait for.

    They write the channels that it reads, or are exits, which decide whether it runs.
    """
    step = plan[step_index]
    input_spans = [step.source, step.target] if step.accumulate else [step.source]
    return [
        index
        for index in range(step_index)
        if plan[index].exit_threshold is not None
        or any(span.overlaps(plan[index].target) for span in input_spans)
    ]


def build_driver_module() -> ir.Module:
    """Return the module of the driver, the function that each thread of a frame runs.

    The driver returns when every item has been claimed by some thread, or an exit is taken. Its ten
    arguments are:

    - the addresses of the `Schedule`'s `items`, `dependencies` and `queues`, of which it modifies
      `queues`;
    - the address of the int32 completion flags;
    - the address of the int64 step table [step, 2], with each step's kernel and argument addresses;
    - the address of the thread's scratch memory;
    - the number of queues, and the index of the queue to scan first;
    - the address of `sched_yield`;
    - the address of an int32 that a kernel sets to end the frame.
    """
    builder = Emitter(10)
    items, dependencies, queues, flags, step_table, scratch = builder.function.args[:6]
    queue_count, first_queue_index, yield_address, exit_address = builder.function.args[6:]

    def call_address(address: ir.Value, *arguments: ir.Value) -> None:
        signature = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
        builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)

    def check_dependencies(start: ir.Value, stop: ir.Value) -> ir.Value:
        """Emit whether all the flags that `dependencies[start:stop]` index are set."""
        all_set = builder.declare_variable(I32(1))
        with builder.emit_loop(start, stop) as index:
            flag_index = builder.load_at(I64, dependencies, (index, 8))
            flag = builder.get_pointer(I32, flags, (flag_index, 4))
            conjunction = builder.and_(
                builder.load(all_set), builder.load_atomic(flag, "acquire", 4)
            )
            builder.store(conjunction, all_set)
        return builder.icmp_signed("!=", builder.load(all_set), I32(0))

    def run_item(item_index: ir.Value, step_index: ir.Value, index_in_step: ir.Value) -> None:
        """Emit the kernel call of an item, and the store of its completion flag."""
        kernel_address = builder.load_at(I64, step_table, (step_index, 16), 0)
        arguments_address = builder.load_at(I64, step_table, (step_index, 16), 8)
        call_address(kernel_address, arguments_address, index_in_step, scratch)
        flag = builder.get_pointer(I32, flags, (item_index, 4), 4)
        builder.store_atomic(I32(1), flag, "release", 4)

    scan_block = builder.append_basic_block()
    builder.branch(scan_block)
    builder.position_at_end(scan_block)
    with builder.emit_loop(0, MAX_SPIN_COUNT):
        has_pending_items = builder.declare_variable(I64(0))
        with builder.emit_loop(0, queue_count) as scan_index:
            queue_index = builder.urem(builder.add(first_queue_index, scan_index), queue_count)
            queue_head = builder.get_pointer(I64, queues, (queue_index, 64))
            item_index = builder.load_atomic(queue_head, "monotonic", 8)
            queue_stop = builder.load_at(I64, queues, (queue_index, 64), 8)
            with builder.if_then(builder.icmp_signed("<", item_index, queue_stop)):
                builder.store(I64(1), has_pending_items)
                step_index, index_in_step, start, stop = (
                    builder.load_at(I64, items, (item_index, 32), 8 * field) for field in range(4)
                )
                is_ready = check_dependencies(start, stop)
                # After the dependencies, because an exit sets this before its completion flag.
                exit_word = builder.load_atomic(
                    builder.get_pointer(I32, exit_address), "acquire", 4
                )
                with builder.if_then(builder.icmp_signed("!=", exit_word, I32(0)), likely=False):
                    builder.ret_void()
                with builder.if_then(is_ready):
                    next_index = builder.add(item_index, I64(1))
                    exchange = builder.cmpxchg(queue_head, item_index, next_index, "monotonic")
                    is_claimed = builder.extract_value(exchange, 1)
                    with builder.if_then(is_claimed):
                        run_item(item_index, step_index, index_in_step)
                    builder.branch(scan_block)
        with builder.if_then(builder.icmp_signed("==", builder.load(has_pending_items), I64(0))):
            builder.ret_void()
    call_address(yield_address)
    builder.branch(scan_block)
    return builder.module
