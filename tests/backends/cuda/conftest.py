"""Fixtures that run the `cuda` backend on the fake driver.

Triton is imported inside the fixtures, because pytest can load this module before the root
conftest sets TRITON_INTERPRET.
"""

import numpy as np
import pytest

from fcdn_edge.backends import selection


@pytest.fixture(autouse=True)
def speed_up_interpreter(monkeypatch):
    """Make the interpreter multiply with BLAS, and patch `triton.language` once per launch."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    function_class = interpreter.InterpretedFunction
    run_kernel = function_class.run
    call_function = function_class.__call__
    patched_modules = set()

    def run(function, *arguments, **options):
        patched_modules.clear()
        return run_kernel(function, *arguments, **options)

    def call(function, *arguments, **options):
        if function.fn.__module__ in patched_modules:
            return function.rewrite()(*arguments, **options)
        patched_modules.add(function.fn.__module__)
        return call_function(function, *arguments, **options)

    def create_dot(builder, left, right, sums, *options):
        # Sums of int8 products are exact in float32 for up to 1,024 terms.
        product = left.data.astype(np.float32) @ right.data.astype(np.float32)
        return interpreter.TensorHandle(product.astype(np.int32) + sums.data, sums.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", create_dot)
    monkeypatch.setattr(function_class, "run", run)
    monkeypatch.setattr(function_class, "__call__", call)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """The result of `install_fake_driver`, which the `cuda` backend then uses as its GPU."""
    pytest.importorskip("cuda.bindings")
    pytest.importorskip("triton")
    from fcdn_edge.backends.cuda import backend as cuda_backend
    from tests.fakes.cuda_driver import install_fake_driver

    monkeypatch.setenv("FCDN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(selection, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(cuda_backend, "InterpretedBackend", cuda_backend.create_gpu_backend)
    return install_fake_driver(monkeypatch)


@pytest.fixture
def without_tuning(driver, monkeypatch):
    """Make every step use the tile that is fastest in the interpreter."""
    from fcdn_edge.backends.cuda import backend as cuda_backend

    def select_tiles(launches, *buffers):
        return list(map(cuda_backend.select_interpreter_tile, launches))

    monkeypatch.setattr(cuda_backend, "select_tiles", select_tiles)
