"""Compile every kernel of the given models without a GPU, and print each cubin's resource usage."""

import argparse
import json
import re
import subprocess
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import triton

from fcdn_edge.backends.cuda.compiler import compile_kernel, select_assembler
from fcdn_edge.backends.cuda.launches import build_launches
from fcdn_edge.backends.cuda.tiles import create_spec, list_candidate_tiles
from fcdn_edge.runtime.loading import load_model
from fcdn_edge.utils.concurrency import count_usable_cores

MULTIPROCESSOR_COUNTS = (4, 200)  # span the GPUs that exist, and so all candidate tiles


def collect_kernels(model):
    """Return the set of `(variant, tile)` pairs that tuning can compile for `model`."""
    launches = build_launches(
        model.plan,
        model.metadata.size,
        batch_size=1,
        image_address=0,
        output_address=0,
        allocate_memory=lambda byte_count: 0,
        upload_array=lambda array: 0,
    )
    return {
        (launch.variant, tile)
        for launch in launches
        for multiprocessor_count in MULTIPROCESSOR_COUNTS
        for tile in list_candidate_tiles(launch, multiprocessor_count)
    }


def sample_jobs(kernels, capabilities):
    """Return one `(variant, tile, capability)` per operator, mode, algorithm and capability.

    Successive jobs take different elements of the sorted `kernels`, to vary the other parameters.
    """
    groups = defaultdict(list)
    for variant, tile in kernels:
        groups[variant.operator, variant.mode, tile.algorithm].append((variant, tile))
    for operator, mode, algorithm in list(groups):
        if algorithm == "direct":  # a reference tile's code is a subset of a direct tile's
            del groups[operator, mode, "reference"]
    return [
        (*group[(len(group) - 1) * index // max(len(capabilities) - 1, 1)], capability)
        for group in groups.values()
        for index, capability in enumerate(capabilities)
    ]


def inspect_kernel(variant, tile, capability):
    """Compile one kernel for the compute `capability`, and return its properties as a dict."""
    compiled = compile_kernel(create_spec(variant, tile, capability), capability)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        output = subprocess.check_output(command, text=True)
    usage = dict(re.findall(r"(REG|STACK|LOCAL):(\d+)", output))
    ptx = compiled.asm["ptx"]
    parameter_bits = re.findall(rf"\.param \.[usb](\d+) .*{compiled.metadata.name}_param", ptx)
    return {
        **variant._asdict(),
        **tile._asdict(),
        "sm": capability,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared_bytes": compiled.metadata.shared,
        "scratch_bytes": compiled.metadata.global_scratch_size,
        "int8_matrix_instructions": len(re.findall(r"mma\S*\.s32\.s8\.s8", ptx)),
        "parameter_bits": [int(bits) for bits in parameter_bits],
        "waits_for_previous_launch": "griddepcontrol.wait" in ptx,
        "ptx_version": re.search(r"\.version (\S+)", ptx)[1],
        "threads": int(re.search(r"\.reqntid (\d+)", ptx)[1]),
    }


def main():
    """Print one line of JSON for each kernel and compute capability."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--sm", nargs="+", type=int, default=[87, 89, 90])
    parser.add_argument("--driver", type=int, default=13000, help="such as 12060 for CUDA 12.6")
    parser.add_argument("--sample", action="store_true", help="one kernel per mode and algorithm")
    arguments = parser.parse_args()
    select_assembler(arguments.driver)
    kernels = set()
    for model_name in arguments.models:
        kernels |= collect_kernels(load_model(model_name, "int8"))
    jobs = [(*kernel, capability) for capability in arguments.sm for kernel in sorted(kernels)]
    if arguments.sample:
        jobs = sample_jobs(sorted(kernels), arguments.sm)
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        for row in pool.map(lambda job: inspect_kernel(*job), jobs):
            print(json.dumps(row))


if __name__ == "__main__":
    main()
