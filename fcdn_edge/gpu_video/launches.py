"""Launch the kernels for frames of one layout, with their tables in device memory."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fcdn_edge.backends.cuda.compiler import Kernel, KernelSpec, load_kernels
from fcdn_edge.gpu_video import kernels
from fcdn_edge.gpu_video.memory import Block, MemoryPool
from fcdn_edge.gpu_video.tables import (
    DeviceFrame,
    FrameLayout,
    build_offsets,
    build_rgb_matrix,
    measure_filters,
)
from fcdn_edge.resizing import measure_mask_indices
from fcdn_edge.types import Size
from fcdn_edge.video.overlay import OVERLAY_TRANSFORM, OverlayRenderer

BLOCK_PIXELS = 256  # per thread block
COUNT_BLOCK_PIXELS = 2048  # Each of these blocks does one atomic addition per class.
_MAX_CACHED_OVERLAYS = 4
# The type of each parameter that is not an i32, by name. The planes' type depends on the format.
_PARAMETER_TYPES = {
    **dict.fromkeys(("image", "mask", "output", "legend"), "*u8"),
    **dict.fromkeys(("row_offsets", "column_offsets", "mask_rows", "mask_columns"), "*i32"),
    **dict.fromkeys(("counts", "row_repeats", "column_repeats"), "*i32"),
    **dict.fromkeys(("row_weights", "column_weights", "matrix", "output_matrix", "tints"), "*fp32"),
}


def create_spec(function: Any, **constants: Any) -> KernelSpec:
    """Return the specialization of a function of `kernels`. `BLOCK` is added to `constants`."""
    constants["BLOCK"] = COUNT_BLOCK_PIXELS if function is kernels.count_classes else BLOCK_PIXELS
    plane_type = "*u16" if constants.get("PIXEL_FORMAT") == "p010le" else "*u8"
    types = _PARAMETER_TYPES | {"first_plane": plane_type, "second_plane": plane_type}
    names = [name for name in function.arg_names if name not in constants]
    return KernelSpec(function, {name: types.get(name, "i32") for name in names}, constants)


class KernelLauncher:
    """Compiles and loads each specialization of a kernel at its first launch."""

    def __init__(self, pool: MemoryPool) -> None:
        self.pool = pool
        self._kernels: dict[tuple[Any, ...], tuple[Kernel, int]] = {}
        self._lock = threading.Lock()

    def launch_kernel(
        self, function: Any, size: Size, arguments: Sequence[Any], stream: Any,
        **constants: Any,
    ) -> None:  # fmt: skip
        """Enqueue `function` on `stream`, for an image of `size`. A Block passes its address."""
        key = (function.__name__, *constants.values())
        with self._lock:
            if key not in self._kernels:
                spec = create_spec(function, **constants)
                (kernel,) = load_kernels(self.pool.gpu, [spec])
                self._kernels[key] = kernel, spec.constants["BLOCK"]
            kernel, block_pixels = self._kernels[key]
        values = [value.address if isinstance(value, Block) else value for value in arguments]
        kernel.launch([math.ceil(size.width * size.height / block_pixels)], values, stream)


class FrameLauncher:
    """Enqueues the kernels for frames of `layout` and a network of `input_size`.

    The caller keeps this object and all arguments until the stream's work is complete.
    """

    def __init__(self, launcher: KernelLauncher, layout: FrameLayout, input_size: Size) -> None:
        self.input_size = input_size
        self.size = layout.size
        self.even_size = Size(*(side + side % 2 for side in self.size))
        self._launch_kernel = launcher.launch_kernel
        self._layout = layout
        upload = partial(_upload_tables, launcher.pool)
        row_offsets, column_offsets = build_offsets(layout)
        rows, columns = measure_filters(self.size, input_size)
        self._tap_counts = {"ROW_TAPS": len(rows.indices), "COLUMN_TAPS": len(columns.indices)}
        self._filter_tables = upload(
            row_offsets[rows.indices],
            column_offsets[columns.indices],
            rows.weights,
            columns.weights,
        )
        (self._matrix,) = upload(build_rgb_matrix(layout))
        mask_rows, mask_columns = measure_mask_indices(input_size, self.size)
        self._repeat_tables = upload(
            np.bincount(mask_rows, minlength=input_size.height),
            np.bincount(mask_columns, minlength=input_size.width),
        )
        # Repeating the last entry pads an odd frame as the encoder requires.
        tables = (row_offsets, column_offsets, mask_rows * input_size.width, mask_columns)
        self._pixel_tables = upload(*(np.concatenate([table, table[-1:]]) for table in tables))
        self._get_overlay_arguments = lru_cache(_MAX_CACHED_OVERLAYS)(
            partial(_upload_overlay_arguments, launcher.pool, self.size)
        )

    def enqueue_preprocessing(self, frame: DeviceFrame, image_address: int, stream: Any) -> None:
        """Write the network's input for `frame` to `image_address`."""
        layout = self._layout
        arguments = (
            *(*frame.plane_addresses, image_address, *self._filter_tables, self._matrix),
            *(layout.channel_stride, *self.input_size),
        )
        self._launch_kernel(
            kernels.preprocess_frame, self.input_size, arguments, stream,
            PIXEL_FORMAT=layout.pixel_format, **self._tap_counts,
        )  # fmt: skip

    def enqueue_counting(
        self, mask_address: int, counts_address: int, class_count: int, stream: Any
    ) -> None:
        """Add each class's pixels at the frame's size to the int32 array at `counts_address`."""
        arguments = (mask_address, counts_address, *self._repeat_tables, *self.input_size)
        self._launch_kernel(
            kernels.count_classes, self.input_size, (*arguments, class_count), stream
        )

    def enqueue_upsampling(self, mask_address: int, output: Block, stream: Any) -> None:
        """Write the network's mask to `output`, at the frame's size."""
        arguments = (mask_address, output, *self._pixel_tables[2:], *self.size)
        self._launch_kernel(kernels.upsample_mask, self.size, arguments, stream)

    def enqueue_overlay(
        self, frame: DeviceFrame, mask_address: int, renderer: OverlayRenderer, output: Block,
        stream: Any,
    ) -> None:  # fmt: skip
        """Write the overlay of `renderer` to `output`, as NV12 of `even_size`."""
        arguments = (
            *(*frame.plane_addresses, mask_address, output, *self._pixel_tables, self._matrix),
            *(*self._get_overlay_arguments(renderer), *self.even_size),
        )
        self._launch_kernel(
            kernels.draw_overlay, self.even_size, arguments, stream,
            PIXEL_FORMAT=self._layout.pixel_format,
        )  # fmt: skip


def _upload_tables(pool: MemoryPool, *tables: np.ndarray) -> list[Block]:
    """Upload each of `tables` as float32 or int32."""
    return [
        pool.upload_array(table.astype(np.float32 if table.dtype.kind == "f" else np.int32))
        for table in tables
    ]


def _upload_overlay_arguments(
    pool: MemoryPool, frame_size: Size, renderer: OverlayRenderer
) -> tuple[Block | int, ...]:
    """Return the arguments of `draw_overlay` from `output_matrix` to `legend_height`."""
    tints = np.column_stack([renderer.palette, renderer.opacity * renderer.is_visible])
    tables = _upload_tables(pool, OVERLAY_TRANSFORM[:3], tints)
    legend = renderer.get_legend(frame_size)
    return *tables, pool.upload_array(legend) if legend.size else 0, *Size.from_image(legend)
