"""Compiles LLVM IR for the host, and caches the object code on disk and in the process."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path

import llvmlite
from llvmlite import binding, ir

from fcdn_edge.backends.cpu.ir_builder import ENTRY_POINT
from fcdn_edge.backends.cpu.isa import Isa
from fcdn_edge.utils.cache import get_cache_path, hash_source_files, read_cache, write_cache

log = logging.getLogger(__name__)

_llvm_lock = threading.Lock()  # LLVM's global context is not thread-safe
_execution_engines: dict[str, binding.ExecutionEngine] = {}  # by cache key


def create_target_machine(isa: Isa, triple: str | None = None) -> binding.TargetMachine:
    """Return an LLVM target machine for `isa` and the target `triple`, by default the host's.

    Only `isa.features` are enabled, so forcing an ISA tests exactly its instructions.
    """
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(triple or binding.get_process_triple())
    features = ",".join(f"+{name}" for name in isa.features)
    return target.create_target_machine(features=features, opt=3, reloc="pic", codemodel="small")


def optimize_module(module: ir.Module, machine: binding.TargetMachine) -> binding.ModuleRef:
    """Set the target of `module` to `machine`, and return a parsed copy optimized at level 2."""
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    parsed_module = binding.parse_assembly(str(module))
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = False
    tuning.loop_vectorization = False
    tuning.slp_vectorization = False
    pass_builder = binding.create_pass_builder(machine, tuning)
    pass_builder.getModulePassManager().run(parsed_module, pass_builder)
    return parsed_module


def load_functions(isa: Isa, builders: dict[str, Callable[[], ir.Module]]) -> dict[str, int]:
    """Load native functions for `isa` into this process, compiling those that are not cached.

    Args:
        isa: The instruction set to compile for.
        builders: For each function name, a callable that builds its module. The name is part of
            the cache key, and the callable runs only on a cache miss.

    Returns:
        The address of each function by name, valid until the process exits.
    """
    addresses = {}
    has_logged = False
    with _llvm_lock:
        for name, build_module in builders.items():
            key = f"{_get_toolchain_id()} {isa.name} {name}"
            if key not in _execution_engines:
                machine = create_target_machine(isa)
                cache_path = get_cache_path("kernels", key.encode(), ".o")
                object_code = read_cache(cache_path)
                if object_code is None:
                    if not has_logged:
                        log.info("Compiling %s kernels, once for this machine", isa.name)
                        has_logged = True
                    object_code = machine.emit_object(optimize_module(build_module(), machine))
                    write_cache(cache_path, object_code)
                _execution_engines[key] = _load_object_code(object_code, machine)
            addresses[name] = _execution_engines[key].get_function_address(ENTRY_POINT)
    return addresses


def _load_object_code(
    object_code: bytes, machine: binding.TargetMachine
) -> binding.ExecutionEngine:
    execution_engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    execution_engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
    execution_engine.finalize_object()
    return execution_engine


@cache
def _get_toolchain_id() -> str:
    """Return a string that changes with llvmlite, the host's triple and this package's source."""
    source_hash = hash_source_files(Path(__file__).parent)
    return f"{llvmlite.__version__} {binding.get_process_triple()} {source_hash}"
