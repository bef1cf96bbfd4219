"""The feature buffers, kernel arguments and scratch memory of one `infer` call."""

from __future__ import annotations

from abc import ABC, abstractmethod

import cv2
import numpy as np

from fcdn_edge.backends.base import Outputs
from fcdn_edge.backends.cpu.isa import Isa
from fcdn_edge.backends.cpu.kernel_context import Arguments
from fcdn_edge.backends.cpu.kernel_linear import HEADER_BYTES, count_logits_bytes
from fcdn_edge.backends.cpu.partitioning import Task
from fcdn_edge.backends.cpu.weight_packing import STRIDED_STEM_SCHEMES
from fcdn_edge.ir.exits import list_exit_thresholds
from fcdn_edge.ir.plan import (
    count_level_channels,
    count_output_planes,
    get_level_size,
    get_output_shape,
)
from fcdn_edge.model.layers import IMAGE_LEVEL, LOGITS_LEVEL, VECTOR_LEVEL
from fcdn_edge.types import Size

# Kernels read and write entire tiles, row pairs and batches of patches, and mask the pixels outside
# the frame. These margins keep all such accesses inside each buffer.
TOP_MARGIN_ROWS = 4
BOTTOM_MARGIN_ROWS = 18
MARGIN_TILES = 2


def _allocate_aligned(*shape: int) -> np.ndarray:
    """Return a zeroed uint8 array of `shape` whose address is a multiple of 64."""
    byte_count = int(np.prod(shape))
    allocation = np.zeros(byte_count + 64, np.uint8)
    return allocation[-allocation.ctypes.data % 64 :][:byte_count].reshape(shape)


class Workspace(ABC):
    """The memory that `tasks` use on a frame of `size`. `kernels` has each task's address.

    Attributes:
        levels: Each level's buffer, as [row, tile, group, pixel, byte].
        exit_word: The int32 [1] that ends a frame early if it is not 0.
    """

    def __init__(
        self, tasks: list[Task], kernels: list[int], size: Size, isa: Isa, thread_count: int
    ) -> None:
        self._tasks = tasks
        self._plan = tuple(task.step for task in tasks)
        self._size = size
        self._tile_width = isa.tile_width
        self._class_count = self._plan[-1].target.channels
        self.exit_word = np.zeros(1, np.int32)
        self.levels = {
            level: self._allocate_level(level, channel_count)
            for level, channel_count in count_level_channels(self._plan).items()
        }
        self.levels[IMAGE_LEVEL][..., :3] = self._plan[0].get_stem_zero_point()
        self._image = self.get_frame_view(IMAGE_LEVEL)
        self.arguments = np.array([self._build_arguments(task) for task in tasks], np.int64)
        addresses = [row.ctypes.data for row in self.arguments]
        self.steps = np.array(list(zip(kernels, addresses, strict=True)), np.int64)
        self.scratch = _allocate_aligned(thread_count, max(task.scratch_bytes for task in tasks))

    def start_frame(self, image: np.ndarray) -> None:
        """Copy the uint8 RGB `image` [H, W, 3] to the stem's source."""
        cv2.cvtColor(image, cv2.COLOR_RGB2RGBA, dst=self._image)
        self.exit_word[0] = 0

    @abstractmethod
    def copy_outputs(self) -> Outputs:
        """Return the results of the frame that has run."""

    def get_frame_view(self, level: int) -> np.ndarray:
        """Return a view [H, W, bytes per pixel] of the image or the mask buffer at `level`."""
        buffer = self.levels[level]
        rows = buffer.reshape(len(buffer), -1, buffer.shape[-1])
        return rows[TOP_MARGIN_ROWS:][: self._size.height, : self._size.width]

    def _allocate_level(self, level: int, channel_count: int) -> np.ndarray:
        row_count, tile_count = self._count_rows_and_tiles(level)
        return _allocate_aligned(row_count, tile_count, -(-channel_count // 4), self._tile_width, 4)

    def _count_rows_and_tiles(self, level: int) -> tuple[int, int]:
        width, height = get_level_size(self._size, level)
        row_count = TOP_MARGIN_ROWS + height + BOTTOM_MARGIN_ROWS
        return row_count, -(-width // self._tile_width) + MARGIN_TILES

    def _build_arguments(self, task: Task) -> Arguments:
        step, packed = task.step, task.packed
        buffer_fields = []
        for span in (step.source, step.target):
            view = self.levels[span.level][TOP_MARGIN_ROWS:, :, span.start // 4]
            buffer_fields += [view.ctypes.data, *view.strides[:2]]
        width, height = get_level_size(self._size, step.source.level)
        column_count = width
        if packed.variant.scheme in STRIDED_STEM_SCHEMES:
            column_count = width // 2
        elif step.resample == "up":
            column_count = -(-get_level_size(self._size, step.target.level).width // 2)
        return Arguments._make(
            [
                *buffer_fields,
                *(width, height, column_count),
                *(packed.group_count, packed.block_count, task.batch_count),
                *(array.ctypes.data for array in packed[1:]),
            ]
        )


class MaskWorkspace(Workspace):
    """The workspace of a segmentation network. `kernel_softmax` describes its last buffer."""

    def copy_outputs(self) -> Outputs:
        outputs = {"mask": self.get_frame_view(LOGITS_LEVEL)[..., 0].copy()}
        if name := self._tasks[-1].packed.variant.extra_output:
            width, height = self._size
            plane_count = count_output_planes(name, self._class_count)
            rows = self.levels[LOGITS_LEVEL][TOP_MARGIN_ROWS:][:height].reshape(height, -1)
            mask_row_bytes = rows.shape[1] // (1 + 4 * plane_count)
            planes = rows[:, mask_row_bytes:].view(np.float32).reshape(height, plane_count, -1)
            output = planes[..., :width].transpose(1, 0, 2).copy()
            outputs[name] = output.reshape(get_output_shape(name, self._class_count, self._size))
        return outputs

    def _allocate_level(self, level: int, channel_count: int) -> np.ndarray:
        if level != LOGITS_LEVEL:
            return super()._allocate_level(level, channel_count)
        row_count, tile_count = self._count_rows_and_tiles(level)
        extra_output = self._tasks[-1].packed.variant.extra_output
        tile_count *= 1 + 4 * count_output_planes(extra_output, channel_count)
        return _allocate_aligned(row_count, tile_count, 1, self._tile_width, 1)


class ClassifierWorkspace(Workspace):
    """The workspace of a classifier. `kernel_linear` describes its last buffer."""

    def __init__(
        self, tasks: list[Task], kernels: list[int], size: Size, isa: Isa, thread_count: int
    ) -> None:
        super().__init__(tasks, kernels, size, isa, thread_count)
        target = self.levels[LOGITS_LEVEL][TOP_MARGIN_ROWS].ravel()
        self.exit_word = target[:4].view(np.int32)
        self._logits = target[HEADER_BYTES:].view(np.float32)[: self._class_count]
        self._has_early_exits = bool(list_exit_thresholds(self._plan))

    def copy_outputs(self) -> Outputs:
        outputs = {"logits": self._logits.copy()}
        if self._has_early_exits:
            outputs["exit"] = np.array(self.exit_word[0] - 1)
        return outputs

    def _allocate_level(self, level: int, channel_count: int) -> np.ndarray:
        if level == VECTOR_LEVEL:  # one pixel, in groups of four float32
            return _allocate_aligned(TOP_MARGIN_ROWS + 1, 1, channel_count // 4, 1, 16)
        if level == LOGITS_LEVEL:
            return _allocate_aligned(
                TOP_MARGIN_ROWS + 1, 1, 1, 1, count_logits_bytes(channel_count)
            )
        return super()._allocate_level(level, channel_count)


WORKSPACE_TYPES: dict[str, type[Workspace]] = {
    "segment": MaskWorkspace,
    "classify": ClassifierWorkspace,
}
