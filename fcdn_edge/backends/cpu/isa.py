"""The instruction sets (ISAs) that the kernels support, and detection of the host's.

The ISAs differ in their dot-product instruction and in the width of its accumulators.
"""

from __future__ import annotations

import ctypes
import os
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from llvmlite import binding, ir

from fcdn_edge.backends.cpu.ir_builder import I8, I16, Emitter
from fcdn_edge.errors import InputError

AT_HWCAP = 16  # from Linux's auxvec.h
AT_HWCAP2 = 26
HWCAP_ASIMDDP = 1 << 20  # from Linux's hwcap.h
HWCAP2_I8MM = 1 << 13

# (builder, sums, pixels, weights) -> sums. Adds four byte products to each 32-bit lane of `sums`.
DotEmitter = Callable[[Emitter, ir.Value, ir.Value, ir.Value], ir.Value]


def _emit_vnni_dot(
    builder: Emitter, sums: ir.Value, pixels: ir.Value, weights: ir.Value
) -> ir.Value:
    if binding.llvm_version_info[0] >= 22:  # LLVM 22 changed the operand elements from i32 to i8
        pixels = builder.reinterpret_vector(pixels, I8)
        weights = builder.reinterpret_vector(weights, I8)
    name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}"
    return builder.call_intrinsic(name, sums.type, sums, pixels, weights)


def _emit_multiply_add(assembly: str, builder: Emitter, *operands: ir.Value) -> ir.Value:
    """Emit the two x86 instructions `assembly`, on the `operands` of a DotEmitter."""
    # Inline assembly prevents LLVM from reassociating the additions, which would spill the sums.
    vector_type = operands[0].type
    signature = ir.FunctionType(ir.LiteralStructType([vector_type] * 2), [vector_type] * 3)
    results = builder.asm(signature, assembly, "=x,=&x,0,x,x", operands, side_effect=False)
    return builder.extract_value(results, 0)


_emit_avx2_dot: DotEmitter = partial(_emit_multiply_add, "vpmaddubsw $4, $3, $1\nvpaddw $1, $0, $0")
# Adds two products of int16 values to each int32 lane.
emit_int16_dot: DotEmitter = partial(_emit_multiply_add, "vpmaddwd $4, $3, $1\nvpaddd $1, $0, $0")


def _emit_arm_dot(
    builder: Emitter, sums: ir.Value, pixels: ir.Value, weights: ir.Value
) -> ir.Value:
    pixels = builder.reinterpret_vector(pixels, I8)
    weights = builder.reinterpret_vector(weights, I8)
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return builder.call_intrinsic(name, sums.type, sums, pixels, weights)


def _emit_arm_matrix_product(
    builder: Emitter, sums: ir.Value, pixels: ir.Value, weights: ir.Value
) -> ir.Value:
    pixels = builder.reinterpret_vector(pixels, I8)
    weights = builder.reinterpret_vector(weights, I8)
    name = "llvm.aarch64.neon.smmla.v4i32.v16i8"
    return builder.call_intrinsic(name, sums.type, sums, weights, pixels)


def widen_int16_sums(builder: Emitter, sums: ir.Value) -> ir.Value:
    """Emit the int32 sum of the two int16 accumulators in each lane of the AVX2 vector `sums`."""
    int16_sums = builder.reinterpret_vector(sums, I16)
    ones = int16_sums.type(1)
    return builder.call_intrinsic("llvm.x86.avx2.pmadd.wd", sums.type, int16_sums, ones)


@dataclass(frozen=True)
class Isa:
    """An instruction set, as the kernel generator needs to know it.

    Attributes:
        name: The value of `FCDN_ISA` that selects it.
        architecture: The first component of its LLVM target triple.
        features: The LLVM target features that it requires.
        lane_count: The number of 32-bit lanes, and so of pixels, in a vector.
        block_sizes: The output channel counts whose sums fit in registers, largest first.
        emit_dot: The function that emits the dot-product instruction.
        has_signed_pixels: Whether `emit_dot` reads pixels as int8 instead of uint8. Weights are
            always int8.
        has_int16_sums: Whether `emit_dot` keeps two int16 sums in each lane, which must pass
            through `widen_int16_sums` before they overflow.
        has_matrix_product: Whether `emit_dot` multiplies two outputs by two pixels, over two
            groups. Its sums are then [output, pixel].
    """

    name: str
    architecture: str
    features: tuple[str, ...]
    lane_count: int
    block_sizes: tuple[int, ...]
    emit_dot: DotEmitter
    has_signed_pixels: bool = False
    has_int16_sums: bool = False
    has_matrix_product: bool = False

    @property
    def tile_width(self) -> int:
        """The number of pixels of one row that a kernel computes at a time: two vectors."""
        return 2 * self.lane_count


_AVX512_FEATURES = ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
_ARM_FEATURES = ("neon", "dotprod")
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512vnni", "x86_64", _AVX512_FEATURES, 16, (12, 8, 4), _emit_vnni_dot),
        Isa("avxvnni", "x86_64", ("avx2", "fma", "avxvnni"), 8, (4,), _emit_vnni_dot),
        Isa("avx2", "x86_64", ("avx2", "fma"), 8, (4,), _emit_avx2_dot, has_int16_sums=True),
        Isa(
            "i8mm",
            "aarch64",
            (*_ARM_FEATURES, "i8mm"),
            4,
            (12, 8, 4),
            _emit_arm_matrix_product,
            has_signed_pixels=True,
            has_matrix_product=True,
        ),
        Isa("sdot", "aarch64", _ARM_FEATURES, 4, (12, 8, 4), _emit_arm_dot, has_signed_pixels=True),
    )
}


def _detect_arm_features() -> set[str]:
    """Return the host's Arm features from the operating system, because LLVM reports too few."""
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":  # Every Apple CPU has dotprod.
        has_i8mm = ctypes.c_int(0)
        size = ctypes.c_size_t(ctypes.sizeof(has_i8mm))
        name = b"hw.optional.arm.FEAT_I8MM"
        libc.sysctlbyname(
            name, ctypes.byref(has_i8mm), ctypes.byref(size), None, ctypes.c_size_t(0)
        )
        flags = {"dotprod": 1, "i8mm": has_i8mm.value}
    else:
        flags = {
            "dotprod": libc.getauxval(AT_HWCAP) & HWCAP_ASIMDDP,
            "i8mm": libc.getauxval(AT_HWCAP2) & HWCAP2_I8MM,
        }
    return {"neon", *(name for name, flag in flags.items() if flag)}


@cache
def list_supported_isas() -> tuple[Isa, ...]:
    """Return the ISAs that the host can run, fastest first. There are none on Windows."""
    if sys.platform == "win32":
        return ()
    if platform.machine() in ("aarch64", "arm64"):
        host_features = _detect_arm_features()
    else:
        host_features = {
            name for name, enabled in binding.get_host_cpu_features().items() if enabled
        }
    return tuple(isa for isa in ISAS.values() if host_features.issuperset(isa.features))


def select_isa() -> Isa:
    """Return the ISA that the environment variable `FCDN_ISA` names, or else the fastest.

    Raises:
        InputError: The host supports no ISA, or not the one that `FCDN_ISA` names.
    """
    requested_name = os.environ.get("FCDN_ISA")
    supported_isas = list_supported_isas()
    for isa in supported_isas:
        if requested_name in (None, "", isa.name):
            return isa
    if requested_name:
        supported_names = ", ".join(isa.name for isa in supported_isas) or "none"
        raise InputError(
            f"FCDN_ISA must be an instruction set that this CPU supports ({supported_names}), "
            f"got {requested_name!r}; change or unset FCDN_ISA"
        )
    raise InputError(
        "the cpu backend requires Linux or macOS, and a CPU with AVX2 or Arm's dot-product "
        "instructions; use --backend onnxruntime"
    )
