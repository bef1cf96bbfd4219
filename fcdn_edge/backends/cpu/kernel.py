"""Generates the fused kernel, which activates, convolves, resamples and requantizes a row pair.

Features are bytes in the layout [row, tile, group, pixel, 4 channels], so a vector contains
adjacent pixels and the weights are broadcast. Every lane is used, even by a layer with 12 outputs.

Each tile passes through three phases: `kernel_staging`, `kernel_accumulation` and
`kernel_epilogue`.
"""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from fcdn_edge.backends.cpu.ir_builder import I64
from fcdn_edge.backends.cpu.isa import Isa
from fcdn_edge.backends.cpu.kernel_accumulation import emit_accumulation
from fcdn_edge.backends.cpu.kernel_context import KernelContext
from fcdn_edge.backends.cpu.kernel_epilogue import Epilogue
from fcdn_edge.backends.cpu.kernel_linear import build_linear_module
from fcdn_edge.backends.cpu.kernel_pointwise import build_pointwise_module
from fcdn_edge.backends.cpu.kernel_pooling import build_global_pool_module, build_pool_module
from fcdn_edge.backends.cpu.kernel_staging import emit_staging
from fcdn_edge.backends.cpu.kernel_winograd2d import build_winograd2d_module
from fcdn_edge.backends.cpu.weight_packing import Variant

# The schemes that have their own kernel.
_MODULE_BUILDERS: dict[str, Callable[[Variant, Isa], ir.Module]] = {
    "winograd2d": build_winograd2d_module,
    "pointwise": build_pointwise_module,
    "max_pool": build_pool_module,
    "average_pool": build_pool_module,
    "global_pool": build_global_pool_module,
    "linear": build_linear_module,
}


def build_kernel_module(variant: Variant, isa: Isa) -> ir.Module:
    """Return the module of the kernel for `variant` on `isa`.

    The kernel takes the address of a step's `Arguments`, the index of the work item to compute,
    and the address of the calling thread's scratch memory.
    """
    return _MODULE_BUILDERS.get(variant.scheme, _build_row_pair_module)(variant, isa)


def _build_row_pair_module(variant: Variant, isa: Isa) -> ir.Module:
    context = KernelContext(variant, isa)
    builder = context.builder
    tile_count = builder.divide_rounding_up(context.arguments.column_count, isa.tile_width)
    # With a lookahead of one pixel, staging tile -1 supplies pixels -1 and 0.
    with builder.emit_loop(-context.lookahead, tile_count) as tile:
        emit_staging(context, tile)
        with builder.if_then(builder.icmp_signed(">=", tile, I64(0))):
            _emit_blocks(context, tile)
    builder.ret_void()
    return builder.module


def _emit_blocks(context: KernelContext, tile: ir.Value) -> None:
    """Emit the loop over the blocks of output channels, for the staged `tile`."""
    builder = context.builder
    groups_per_block = context.variant.block_size // 4
    weight_cursor = builder.declare_variable(context.arguments.weights)
    epilogue = Epilogue(context, tile)
    with builder.emit_loop(0, context.arguments.block_count) as block_index:
        emit_accumulation(context, tile, weight_cursor)
        with builder.emit_loop(0, groups_per_block) as group_in_block:
            group = builder.sum_terms((block_index, groups_per_block), group_in_block)
            epilogue.finish_group(group, group_in_block)
    if context.variant.scheme == "head":
        epilogue.store_head_outputs()
