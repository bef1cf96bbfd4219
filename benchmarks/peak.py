"""Measures the host's peak dot-product throughput, and the fraction the CPU backend reaches."""

import ctypes
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import fcdn_edge
from fcdn_edge.backends.cpu.compiler import load_functions
from fcdn_edge.backends.cpu.ir_builder import Emitter
from fcdn_edge.ir.plan import count_multiply_adds, get_level_size
from fcdn_edge.model.resolver import BUNDLED_MODELS
from fcdn_edge.utils.timing import time_interleaved

ITERATION_COUNT = 4_000_000


def build_peak_module(isa, accumulator_count):
    """Return a module that loops over `accumulator_count` independent dot products in registers.

    Its function takes the address of `2 + accumulator_count` vectors, 64 bytes apart: the pixels,
    the weights, and the accumulators, which it overwrites.
    """
    builder = Emitter(1, isa.lane_count)
    (address,) = builder.function.args
    pixels, weights, *initial_sums = (
        builder.load_at(builder.int_vector, address, 64 * index)
        for index in range(2 + accumulator_count)
    )
    accumulators = [builder.declare_variable(initial_sum) for initial_sum in initial_sums]
    with builder.emit_loop(0, ITERATION_COUNT):
        for accumulator in accumulators:
            sums = isa.emit_dot(builder, builder.load(accumulator), pixels, weights)
            builder.store(sums, accumulator)
    for index, accumulator in enumerate(accumulators):
        builder.store_at(builder.load(accumulator), address, 64 * (2 + index))
    builder.ret_void()
    return builder.module


def measure_utilization(model_name):
    """Return the peak throughput, and the latency and percentage of peak of a model in INT8.

    Raises:
        SystemExit: The selected instruction set is AVX2.
    """
    segmenter = fcdn_edge.load(model_name, "cpu", precision="int8")
    backend = segmenter.base_backend
    size = segmenter.size
    isa = backend.isa
    if isa.has_int16_sums:
        raise SystemExit(
            f"{isa.name} has no single dot-product instruction to measure; "
            "run this benchmark on a CPU with VNNI or Arm's sdot"
        )
    accumulator_count = 2 * isa.block_sizes[0] + 4
    builders = {f"peak {ITERATION_COUNT}": lambda: build_peak_module(isa, accumulator_count)}
    (loop_address,) = load_functions(isa, builders).values()
    run_loop = ctypes.CFUNCTYPE(None, ctypes.c_int64)(loop_address)
    executor = ThreadPoolExecutor(backend.threads)
    rng = np.random.default_rng(0)
    buffers = rng.integers(0, 256, (backend.threads, 4096), np.uint8)
    frame = rng.integers(0, 256, (size.height, size.width, 3), np.uint8)
    calls = {
        "peak": lambda: list(executor.map(run_loop, (buffer.ctypes.data for buffer in buffers))),
        "backend": lambda: backend.infer(frame)["mask"],
    }
    durations = time_interleaved(calls, 40)
    peak_seconds = float(np.median(durations["peak"]))
    backend_seconds = float(np.median(durations["backend"]))

    # A MAC is one multiply-accumulate. Winograd's F(2,3) saves a third of them.
    peak_macs = backend.threads * ITERATION_COUNT * accumulator_count * 4 * isa.lane_count
    peak_macs *= 2 if isa.has_matrix_product else 1
    peak_macs_per_second = peak_macs / peak_seconds
    direct_macs = count_multiply_adds(backend.plan, size)
    saved_macs = sum(
        np.prod(get_level_size(size, step.source.level)) * step.weight.size / 3
        for step, packed, *_ in backend.tasks
        if packed.variant.scheme == "winograd"
    )

    def compute_peak_percentage(mac_count):
        return round(100 * mac_count / backend_seconds / peak_macs_per_second)

    return {
        "model": model_name,
        "peak_gmac_per_s": round(peak_macs_per_second / 1e9),
        "engine_ms": round(1e3 * backend_seconds, 1),
        "percent_of_peak_counting_direct_convolution": compute_peak_percentage(direct_macs),
        "percent_of_peak_counting_multiplications_done": compute_peak_percentage(
            direct_macs - saved_macs
        ),
    }


if __name__ == "__main__":
    for bundled_name in BUNDLED_MODELS:
        print(json.dumps(measure_utilization(bundled_name)))
