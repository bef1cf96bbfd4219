"""Selects the kernel of each step for one frame size, and divides the step into work items."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fcdn_edge.backends.cpu.isa import Isa
from fcdn_edge.backends.cpu.kernel_context import compute_scratch_bytes
from fcdn_edge.backends.cpu.kernel_linear import pack_linear
from fcdn_edge.backends.cpu.kernel_pointwise import partition_tiles
from fcdn_edge.backends.cpu.kernel_pooling import pack_pooling
from fcdn_edge.backends.cpu.kernel_winograd2d import compute_winograd2d_scratch_bytes
from fcdn_edge.backends.cpu.schedule import ItemRows
from fcdn_edge.backends.cpu.weight_packing import (
    SCHEMES,
    PackedWeights,
    pack_weights,
    pack_winograd2d,
)
from fcdn_edge.backends.cpu.winograd2d import partition_patches, should_use_winograd2d
from fcdn_edge.ir.exits import find_exits
from fcdn_edge.ir.plan import ExtraOutput, Plan, Step, get_level_size
from fcdn_edge.model.layers import Operator
from fcdn_edge.types import Size


class Task(NamedTuple):
    """A step, with everything that running it at one frame size requires.

    Attributes:
        step: The step.
        packed: Its kernel variant and constants.
        item_rows: The rows of its work items.
        scratch_bytes: The size of the scratch memory that its kernel needs.
        batch_count: `Arguments.batch_count`.
    """

    step: Step
    packed: PackedWeights
    item_rows: ItemRows
    scratch_bytes: int
    batch_count: int = 0


class Partitioner:
    """Creates the tasks of `plan`. Those of all frame sizes share their packed weights."""

    def __init__(
        self, plan: Plan, isa: Isa, thread_count: int, extra_output: ExtraOutput | None = None
    ) -> None:
        self._plan = plan
        self._isa = isa
        self._thread_count = thread_count
        self._extra_output = extra_output
        self._packed: dict[tuple[int, bool], PackedWeights] = {}

    def create_tasks(self, size: Size) -> list[Task]:
        """Return the tasks for a frame of `size`, in the order of the steps."""
        handlers: dict[Operator, Callable[[int, Step, Size], Task]] = {
            "convolution": self._create_convolution_task,
            "max_pool": partial(_create_pool_task, -1, 1),
            "average_pool": partial(_create_pool_task, 0, 4),
            "global_pool": _create_global_pool_task,
            "linear": self._create_linear_task,
        }
        return [handlers[step.operator](index, step, size) for index, step in enumerate(self._plan)]

    def _create_linear_task(self, index: int, step: Step, size: Size) -> Task:
        packed = pack_linear(step, find_exits(self._plan).index(index))
        return Task(step, packed, _create_single_item(size), 0)

    def _create_convolution_task(self, index: int, step: Step, size: Size) -> Task:
        target_size = get_level_size(size, step.target.level)
        is_winograd2d = should_use_winograd2d(step, self._isa, target_size, self._thread_count)
        key = (index, is_winograd2d)
        if key not in self._packed:
            self._packed[key] = (
                pack_winograd2d(step)
                if is_winograd2d
                else pack_weights(step, self._isa, self._extra_output)
            )
        packed = self._packed[key]
        if is_winograd2d:
            batch_count, item_rows = partition_patches(target_size, self._thread_count)
            scratch_bytes = compute_winograd2d_scratch_bytes(packed.group_count, packed.block_count)
            return Task(step, packed, item_rows, scratch_bytes, batch_count)
        slots_per_plane = packed.group_count * packed.variant.slots_per_group
        scratch_bytes = compute_scratch_bytes(slots_per_plane, self._isa)
        if packed.variant.scheme == "pointwise":
            tile_count, item_rows = partition_tiles(target_size, self._isa)
            return Task(step, packed, item_rows, scratch_bytes, tile_count)
        scheme = SCHEMES[packed.variant.scheme]
        row_count = 1 if step.resample in ("pool", "stride") else 2
        output_starts = np.arange(0, target_size.height, row_count)
        input_rows = output_starts // row_count * scheme.row_stride
        item_rows = ItemRows(
            input_rows + min(scheme.row_offsets),
            input_rows + max(scheme.row_offsets) + 1,
            output_starts,
            output_starts + row_count,
        )
        return Task(step, packed, item_rows, scratch_bytes)


def _create_pool_task(
    top_offset: int, addend_count: int, index: int, step: Step, size: Size
) -> Task:
    """Return the task of a pooling that reads rows `2 * row + top_offset` to `2 * row + 1`."""
    rows = np.arange(get_level_size(size, step.target.level).height)
    item_rows = ItemRows(2 * rows + top_offset, 2 * rows + 2, rows, rows + 1)
    return Task(step, pack_pooling(step, addend_count), item_rows, 0)


def _create_global_pool_task(index: int, step: Step, size: Size) -> Task:
    width, height = get_level_size(size, step.source.level)
    return Task(step, pack_pooling(step, width * height), _create_single_item(size), 0)


def _create_single_item(size: Size) -> ItemRows:
    """Return the rows of a step whose only item overlaps every row of every level."""
    start, stop = np.array([[0], [size.height]])
    return ItemRows(start, stop, start, stop)
