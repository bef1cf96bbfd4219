"""Tests of real cubins, which Triton compiles without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from fcdn_edge.model.layers import Operator
from fcdn_edge.model.resolver import BUNDLED_MODELS
from tests.helpers import ROOT

pytest.importorskip("triton")

MAX_SHARED_BYTES = 99 * 1024  # per block on sm86 and sm89; Orin has 163 KiB
PARAMETER_BITS = [64] * 7 + [32] * 15 + [64] * 2  # addresses, integers, Triton's scratch addresses


def run_python(*arguments):
    """Return the output of a Python process in which Triton compiles, with an empty cache."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(Path("triton").resolve())
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)


def test_every_mode_and_algorithm_uses_int8_tensor_cores_within_resource_limits():
    output = run_python("-m", "benchmarks.cubins", "--sample", *BUNDLED_MODELS)
    rows = [json.loads(line) for line in output.splitlines()]
    for capability in (87, 89, 90):
        selected = [row for row in rows if row["sm"] == capability]
        modes = {row["mode"] for row in selected}
        assert modes == {"stem", "strided_stem", "none", "pool", "up", "head"}
        assert {row["algorithm"] for row in selected} == {"reference", "direct", "shift", "split"}
    for row in rows:
        assert row["int8_matrix_instructions"], row
        assert row["shared_bytes"] <= MAX_SHARED_BYTES, row
        assert row["spilled_bytes"] == 0, row
        assert row["scratch_bytes"] == 0, row
        assert row["parameter_bits"] == PARAMETER_BITS, row
        assert row["threads"] == 32 * row["warp_count"], row
        is_dependent = row["sm"] == 90 and row["algorithm"] != "reference"
        assert row["waits_for_previous_launch"] == is_dependent, row


def test_heads_with_an_extra_output_compile_without_spills():
    script = """
from benchmarks.cubins import collect_kernels, inspect_kernel, load_model
variant, tile = min(pair for pair in collect_kernels(load_model("fcdn-lite")) if "head" in pair[0])
for name in ("confidence", "logits"):
    row = inspect_kernel(variant._replace(extra_output=name), tile, 87)
    print(bool(row["int8_matrix_instructions"]), row["spilled_bytes"])
"""
    assert run_python("-c", script).splitlines() == ["True 0"] * 2


def test_a_classifiers_kernels_compile_within_resource_limits():
    script = """
import json
from benchmarks.cubins import collect_kernels, inspect_kernel
from tests.backends.classifiers import ARCHITECTURES, generate_classifier
models = [generate_classifier(ARCHITECTURES[name])[0] for name in ("7x7 stem", "early exit")]
kernels = {
    (variant.operator, variant.mode): (variant, tile)
    for model in models
    for variant, tile in sorted(collect_kernels(model))
    if variant.operator != "convolution" or "stride" in variant.mode
}
for index, kernel in enumerate(kernels.values()):
    print(json.dumps(inspect_kernel(*kernel, (87, 90)[index % 2])))
"""
    rows = [json.loads(line) for line in run_python("-c", script).splitlines()]
    assert {row["operator"] for row in rows} == set(get_args(Operator))
    assert {row["mode"] for row in rows} == {"strided_stem", "stride", "none"}
    for row in rows:
        assert bool(row["int8_matrix_instructions"]) == (row["operator"] == "convolution"), row
        assert row["shared_bytes"] <= MAX_SHARED_BYTES, row
        assert (row["spilled_bytes"], row["scratch_bytes"]) == (0, 0), row


def test_sm90_kernel_for_a_cuda_12_driver_is_assembled_by_cuda_12():
    script = """
from benchmarks.cubins import collect_kernels, inspect_kernel, load_model, select_assembler
select_assembler(12060)
print(inspect_kernel(*min(collect_kernels(load_model("fcdn-lite"))), 90)["ptx_version"])
"""
    # Triton emits the latest PTX that its assembler accepts: 8.x for CUDA 12, and 9.x for 13.
    assert run_python("-c", script).startswith("8.")
