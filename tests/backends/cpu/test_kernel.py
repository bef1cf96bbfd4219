"""Tests of cross-compiled kernels: their instructions, and the Arm kernels' masks under QEMU."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from fcdn_edge.backends.cpu import backend as cpu_backend
from fcdn_edge.backends.cpu.compiler import create_target_machine, optimize_module
from fcdn_edge.backends.cpu.ir_builder import ENTRY_POINT
from fcdn_edge.backends.cpu.isa import ISAS, list_supported_isas
from fcdn_edge.backends.cpu.kernel import build_kernel_module
from fcdn_edge.backends.cpu.weight_packing import pack_weights
from fcdn_edge.model.layers import LOGITS_LEVEL
from fcdn_edge.types import Size
from tests.backends.softmax import assert_outputs_match, compute_logits
from tests.helpers import (
    build_integer_plan,
    generate_random_case,
    generate_random_classifier,
    infer_with_numpy,
    iterate_logits_with_numpy,
    require_program,
)

# Calls the driver with one queue, then writes the mask buffer to standard output and exits.
ARM_MAIN_TEMPLATE = """
.globl _start
_start:
    ldr x0, =array0
    ldr x1, =array1
    ldr x2, =array2
    ldr x3, =array3
    ldr x4, =array4
    ldr x5, =array5
    mov x6, 1
    mov x7, 0
    ldr x9, ={exit_address}
    stp xzr, x9, [sp, -16]!
    bl function1
    mov x0, 1
    ldr x1, ={mask_address}
    ldr x2, ={mask_byte_count}
    mov x8, 64  // write
    svc 0
    mov x0, 0
    mov x8, 93  // exit
    svc 0
.data
"""


def generate_arm_assembly(backend, workspace):
    """Return a program that runs one frame on a copy of the memory of `backend` and `workspace`.

    The program includes array files, which this function writes to the current directory.
    """
    flags = np.zeros(len(backend.schedule.items) + 1, np.int32)
    flags[0] = 1
    driver_arguments = [*backend.schedule, flags, workspace.steps, workspace.scratch]
    constants = [array for task in backend.tasks for array in task.packed[1:]]
    arrays = [*driver_arguments, workspace.arguments, *workspace.levels.values(), *constants]
    arrays.append(workspace.exit_word)

    def relocate_value(value):
        """Return `value` relative to an array's symbol if it is an address, else as a literal."""
        for index, array in enumerate(arrays):
            if 0 <= value - array.ctypes.data < array.nbytes:
                return f"array{index} + {value - array.ctypes.data}"
        return str(value)

    mask_buffer = workspace.levels[LOGITS_LEVEL]
    lines = ARM_MAIN_TEMPLATE.format(
        exit_address=relocate_value(workspace.exit_word.ctypes.data),
        mask_address=relocate_value(mask_buffer.ctypes.data),
        mask_byte_count=mask_buffer.nbytes,
    ).splitlines()
    for index, array in enumerate(arrays):
        lines += [".balign 64", f"array{index}:"]
        if array is workspace.steps:
            lines += [
                f".quad function{function_id}, {relocate_value(arguments_address)}"
                for function_id, arguments_address in array.tolist()
            ]
        elif array is workspace.arguments:
            lines += [f".quad {relocate_value(value)}" for value in array.ravel().tolist()]
        else:
            Path(f"array{index}").write_bytes(array.tobytes())
            lines.append(f'.incbin "array{index}"')
    return "\n".join(lines) + "\n"


def infer_under_qemu(monkeypatch, isa_name, plan, frame, extra_output=None):
    """Links the kernels, the driver and a copy of the backend's memory into one Arm executable."""
    qemu = require_program("qemu-aarch64")
    binutils_prefix = require_program("aarch64-linux-gnu-ld").removesuffix("ld")
    size = Size.from_image(frame)

    def cross_compile_functions(isa, builders):
        """Write one object file per function, and return function IDs in place of addresses."""
        function_ids = {}
        for function_id, (name, build_module) in enumerate(builders.items(), 1):
            machine = create_target_machine(isa, "aarch64-unknown-linux-gnu")
            object_path = Path(f"function{function_id}.o")
            object_path.write_bytes(machine.emit_object(optimize_module(build_module(), machine)))
            rename_option = f"--redefine-sym={ENTRY_POINT}={object_path.stem}"
            subprocess.run([f"{binutils_prefix}objcopy", rename_option, object_path], check=True)
            function_ids[name] = function_id
        return function_ids

    monkeypatch.setattr(cpu_backend, "load_functions", cross_compile_functions)
    backend = cpu_backend.CpuBackend(
        plan, size, threads=1, isa=ISAS[isa_name], extra_output=extra_output
    )
    workspace = backend.create_workspace()
    workspace.start_frame(frame)
    assembly = generate_arm_assembly(backend, workspace)
    subprocess.run([f"{binutils_prefix}as", "-o", "main.o"], input=assembly, text=True, check=True)
    subprocess.run([f"{binutils_prefix}ld", "-o", "program", *Path().glob("*.o")], check=True)
    with open("mask", "wb") as mask_file:
        subprocess.run([qemu, "-cpu", "max", "program"], stdout=mask_file, check=True)
    workspace.levels[LOGITS_LEVEL].ravel()[:] = np.fromfile("mask", np.uint8)
    return workspace.copy_outputs()


@pytest.mark.parametrize(
    "isa_name, seed, extra_output",
    [("sdot", 3, None), ("sdot", 103, "confidence"), ("i8mm", 3, None), ("i8mm", 103, None)],
)
def test_arm_mask_equals_reference_under_qemu(monkeypatch, isa_name, seed, extra_output):
    weights, frame = generate_random_case(seed)
    plan = build_integer_plan(weights, frame)
    outputs = infer_under_qemu(monkeypatch, isa_name, plan, frame, extra_output)
    assert (outputs["mask"] == infer_with_numpy(plan, frame)).all()
    if extra_output:
        assert_outputs_match(outputs, extra_output, compute_logits(plan, frame))


@pytest.mark.parametrize("isa_name, seed", [("sdot", 1), ("i8mm", 2)])
def test_arm_logits_equal_reference_under_qemu(monkeypatch, isa_name, seed):
    weights, frame = generate_random_classifier(seed)
    plan = build_integer_plan(weights, frame)
    *_, expected = iterate_logits_with_numpy(plan, frame)
    logits = infer_under_qemu(monkeypatch, isa_name, plan, frame)["logits"]
    np.testing.assert_allclose(logits, expected.ravel(), atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    "isa_name, instruction",
    [
        ("avx512vnni", "vpdpbusd"),
        ("avxvnni", "{vex}"),
        ("avx2", "vpmaddubsw"),
        ("sdot", "sdot"),
        ("i8mm", "smmla"),
    ],
)
def test_kernel_uses_dot_product_instruction_of_its_isa(isa_name, instruction):
    isa = ISAS[isa_name]
    if isa.has_int16_sums and isa not in list_supported_isas():
        pytest.skip("llvmlite parses inline assembly only for the host architecture")
    machine = create_target_machine(isa, f"{isa.architecture}-unknown-linux-gnu")
    plan = build_integer_plan(*generate_random_case(0))
    module = build_kernel_module(pack_weights(plan[1], isa).variant, isa)
    assembly = machine.emit_assembly(optimize_module(module, machine))
    assert instruction in assembly
    assert ("zmm" in assembly) == (isa_name == "avx512vnni")
