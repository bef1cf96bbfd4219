"""The tiles that can compute a step, and the kernel and the grid for each."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, SupportsInt

from fcdn_edge.backends.cuda import classifier_kernels, kernel
from fcdn_edge.backends.cuda.compiler import KernelSpec, load_kernels
from fcdn_edge.backends.cuda.launches import (
    MAX_TILE_CHANNELS,
    VECTOR_BYTES,
    Launch,
    Variant,
    divide_ceiling,
)
from fcdn_edge.backends.nvidia.driver import CudaDevice
from fcdn_edge.model.layers import Operator

_MIN_OVERLAP_CAPABILITY = 90  # for programmatic dependent launch
_POINTER_TYPES = {
    "source": "*i8",
    "target": "*i8",
    "weights": "*i8",
    "bias": "*i32",
    "scales": "*fp32",
    "activation": "*i32",
    "extra_target": "*fp32",
}


class Tile(NamedTuple):
    """The work of one thread block. Every tile of a step gives exactly the same result.

    Attributes:
        algorithm: "direct" loads the inputs once per kernel column. "reference" does the same,
            with no inline assembly and no overlap with the previous launch. "shift" loads them
            once for all columns of a 3x3 kernel. "split" divides the inputs among the warps, for
            feature maps that are too small to occupy the GPU.
        position_count: The number of positions. In a convolution without a stride, each is one
            column of two output rows, and otherwise it is one output pixel.
        output_count: The number of output channels.
        input_count: The number of input channels per iteration, and per warp in "split". In global
            pooling, it is the number of pixels.
        warp_count: The number of warps.
        stage_count: The depth to which loads are pipelined.
    """

    algorithm: Literal["reference", "direct", "shift", "split"]
    position_count: int
    output_count: int
    input_count: int
    warp_count: int
    stage_count: int


class _Handler(NamedTuple):
    """The kernel of one operator.

    Attributes:
        function: The Triton function.
        source_alignment: A divisor of the source's address, unless the source is the image.
        float_pointers: The pointers to float32 that `_POINTER_TYPES` gives another type.
        fixed_tile: The operator's only tile, or None if its tile is tuned.
    """

    function: Any
    source_alignment: int
    float_pointers: tuple[str, ...] = ()
    fixed_tile: Tile | None = None


_WINDOW_HANDLER = _Handler(
    classifier_kernels.pool_windows, 4, ("weights",), Tile("reference", 16, 64, 1, 4, 1)
)
_HANDLERS: dict[Operator, _Handler] = {
    "convolution": _Handler(kernel.compute_step, VECTOR_BYTES),
    "max_pool": _WINDOW_HANDLER,
    "average_pool": _WINDOW_HANDLER,
    "global_pool": _Handler(
        classifier_kernels.pool_globally,
        4,
        ("weights", "target"),
        Tile("reference", 1, 32, 64, 4, 1),
    ),
    "linear": _Handler(
        classifier_kernels.compute_linear,
        VECTOR_BYTES,
        ("source", "target"),
        Tile("reference", 1, 16, 256, 4, 1),
    ),
}


def select_reference_tile(launch: Launch) -> Tile:
    """Return the tile of `launch` whose results the other tiles must reproduce."""
    if fixed_tile := _HANDLERS[launch.variant.operator].fixed_tile:
        return fixed_tile
    output_count = max(16, 1 << (launch.arguments.output_count - 1).bit_length())
    if launch.variant.mode == "head" and output_count > MAX_TILE_CHANNELS:
        return Tile("reference", 32, output_count, 32, 8, 2)
    return Tile("reference", 64, min(output_count, MAX_TILE_CHANNELS), 32, 4, 1)


def select_interpreter_tile(launch: Launch) -> Tile:
    """Return a large reference tile, because the interpreter's time is mostly per thread block."""
    if fixed_tile := _HANDLERS[launch.variant.operator].fixed_tile:
        return fixed_tile
    tile = select_reference_tile(launch)
    block_count = min(compute_grid(launch, tile)[0], 16)
    position_count = tile.position_count << (block_count - 1).bit_length()
    return tile._replace(position_count=position_count, input_count=MAX_TILE_CHANNELS)


def list_candidate_tiles(launch: Launch, multiprocessor_count: int) -> list[Tile]:
    """Return the tiles to time for `launch` on a GPU, starting with the reference tile.

    Each distinct tile adds a compilation to the first use, so this omits those that cannot win.
    """
    variant = launch.variant
    reference = select_reference_tile(launch)
    output_count = reference.output_count
    is_fixed = variant.is_stem or _HANDLERS[variant.operator].fixed_tile
    if is_fixed or output_count > MAX_TILE_CHANNELS:
        return [reference]
    if variant.mode == "head":
        input_count = 64 if launch.arguments.input_count > 32 else 32
        return [reference, Tile("direct", 64, output_count, input_count, 4, 3)]
    narrow_count = min(output_count, 32)
    tiles = [reference, Tile("direct", 64, output_count, 32, 4, 3)]
    if launch.arguments.input_count > 64 and not variant.activate:  # which would spill registers
        tiles.append(Tile("direct", 64, narrow_count, 64, 4, 3))
    if variant.mode == "none" and variant.kernel_size == 3:
        tiles.append(Tile("shift", 64, narrow_count, 32, 4, 3))
    block_count = compute_grid(launch, reference)[0]
    if block_count >= multiprocessor_count:
        tiles.append(Tile("direct", 128, output_count, 32, 8 if output_count > 16 else 4, 2))
    else:
        tiles.append(Tile("split", 16, 16, 32, 8, 3))
        tiles.append(Tile("split", 16 if variant.activate else 32, narrow_count, 32, 4, 3))
    return tiles


def compute_grid(launch: Launch, tile: Tile) -> tuple[int, int, int]:
    """Return the block counts of `launch` along positions, output channels and column parity."""
    arguments = launch.arguments
    position_count = arguments.frame_count * arguments.row_count * arguments.column_count
    shared_position_count = 2 if tile.algorithm == "shift" else 0
    return (
        divide_ceiling(position_count, tile.position_count - shared_position_count),
        divide_ceiling(arguments.output_count, tile.output_count),
        2 if launch.variant.mode == "up" else 1,
    )


def create_spec(variant: Variant, tile: Tile, capability: int) -> KernelSpec:
    """Return the specialization of the kernel for `variant`, `tile` and a compute `capability`."""
    is_optimized = tile.algorithm != "reference"
    overlap = is_optimized and capability >= _MIN_OVERLAP_CAPABILITY
    handler = _HANDLERS[variant.operator]
    parameter_names = handler.function.arg_names
    types = _POINTER_TYPES | dict.fromkeys(handler.float_pointers, "*fp32")
    fields = variant._asdict() | tile._asdict() | {"use_ptx": is_optimized, "overlap": overlap}
    divisors = dict.fromkeys(
        ("weights", "bias", "scales", "activation", "weight_pitch", "weight_plane_pitch"),
        VECTOR_BYTES,
    )
    if not variant.is_stem:
        divisors |= {"source": handler.source_alignment, "source_pitch": VECTOR_BYTES}
    divisors |= dict.fromkeys(("target", "target_pitch", "output_count"), variant.store_alignment)
    return KernelSpec(
        handler.function,
        signature={name: types.get(name, "i32") for name in parameter_names if name.islower()},
        constants={name: fields[name.lower()] for name in parameter_names if name.isupper()},
        divisors={name: divisor for name, divisor in divisors.items() if name in parameter_names},
        warp_count=tile.warp_count,
        stage_count=tile.stage_count,
        is_dependent=overlap,
    )


def select_arguments(launch: Launch) -> list[int]:
    """Return the arguments of `launch` that its kernel takes, in the order of its parameters."""
    parameter_names = _HANDLERS[launch.variant.operator].function.arg_names
    return [getattr(launch.arguments, name) for name in parameter_names if name.islower()]


class TileKernels:
    """The kernels for `(launch, tile)` pairs, compiled and loaded on `gpu`."""

    def __init__(self, gpu: CudaDevice, pairs: Iterable[tuple[Launch, Tile]]) -> None:
        keys = sorted({(launch.variant, tile) for launch, tile in pairs})
        specs = [create_spec(*key, gpu.capability) for key in keys]
        self._kernels = dict(zip(keys, load_kernels(gpu, specs), strict=True))

    def enqueue(self, pairs: Iterable[tuple[Launch, Tile]], stream: SupportsInt) -> None:
        """Enqueue each launch of `pairs` with its tile, in order, on `stream`."""
        for launch, tile in pairs:
            grid = compute_grid(launch, tile)
            self._kernels[launch.variant, tile].launch(grid, select_arguments(launch), stream)
