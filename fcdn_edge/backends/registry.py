"""The table of backends. To add one, subclass Backend and add a row to BACKENDS.

The commands read the names for `--help`, so every heavy module is imported inside a function.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fcdn_edge.backends.base import Backend
    from fcdn_edge.onnx_model.serialization import Model


@dataclass(frozen=True)
class BackendSpec:
    """How to open one backend, and what it requires and supports.

    Attributes:
        open: `open(model, threads, batch_size)` returns the backend at `model.metadata.size`,
            which also computes `model.extra_output`.
        is_available: Returns whether this machine has the backend's packages or instruction set.
        check_requirements: `check_requirements(model, batch_size)` raises the InputError that
            `open` would raise for an unusable installation, without building anything.
        requires_gpu: Whether the backend runs on an NVIDIA GPU.
        requires_full_int8: Whether every step of the model must be quantized.
        supports_batch: Whether `batch_size` can be greater than 1.
        supports_cloning: Whether the backend implements `Backend.clone_at_size`.
    """

    open: Callable[[Model, int | None, int], Backend]
    is_available: Callable[[], bool] = lambda: True
    check_requirements: Callable[[Model, int], None] | None = None
    requires_gpu: bool = False
    requires_full_int8: bool = False
    supports_batch: bool = False
    supports_cloning: bool = False


def _open_tensorrt(model: Model, threads: int | None, batch_size: int) -> Backend:
    from fcdn_edge.backends.tensorrt.backend import TensorRtBackend

    return TensorRtBackend(model)


def _has_tensorrt() -> bool:
    from fcdn_edge.backends.tensorrt.builder import list_installed_packages

    return bool(list_installed_packages())


def _check_tensorrt(model: Model, batch_size: int) -> None:
    from fcdn_edge.backends.nvidia.driver import CudaDevice
    from fcdn_edge.backends.tensorrt.builder import TensorRtBuilder

    TensorRtBuilder()
    CudaDevice().close()


def _open_cuda(model: Model, threads: int | None, batch_size: int) -> Backend:
    from fcdn_edge.backends.cuda import require_triton

    require_triton()  # the next import needs Triton
    from fcdn_edge.backends.cuda.backend import open_cuda_backend

    return open_cuda_backend(model.plan, model.metadata.size, batch_size, model.extra_output)


def _has_triton() -> bool:
    return find_spec("triton") is not None


def _check_cuda(model: Model, batch_size: int) -> None:
    from fcdn_edge.backends.cuda import require_triton

    require_triton()
    import triton

    from fcdn_edge.backends.cuda.backend import check_capability
    from fcdn_edge.backends.cuda.launches import validate_batch_size
    from fcdn_edge.backends.nvidia.driver import CudaDevice

    validate_batch_size(model.metadata.size, batch_size)
    if not triton.knobs.runtime.interpret:
        with closing(CudaDevice()) as gpu:
            check_capability(gpu)


def _open_cpu(model: Model, threads: int | None, batch_size: int) -> Backend:
    from fcdn_edge.backends.cpu.backend import CpuBackend

    return CpuBackend(model.plan, model.metadata.size, threads, extra_output=model.extra_output)


def _has_supported_isa() -> bool:
    from fcdn_edge.backends.cpu.isa import list_supported_isas

    return bool(list_supported_isas())


def _open_onnx_runtime(model: Model, threads: int | None, batch_size: int) -> Backend:
    from fcdn_edge.backends.onnx_runtime import OnnxRuntimeBackend

    return OnnxRuntimeBackend(model.with_integer_graph().graph, threads)


# The CPU backends are in order of preference: `select_cpu_backend` returns the first usable one.
BACKENDS = {
    "tensorrt": BackendSpec(_open_tensorrt, _has_tensorrt, _check_tensorrt, requires_gpu=True),
    "cuda": BackendSpec(
        _open_cuda,
        _has_triton,
        _check_cuda,
        requires_gpu=True,
        requires_full_int8=True,
        supports_batch=True,
    ),
    "cpu": BackendSpec(
        _open_cpu, _has_supported_isa, requires_full_int8=True, supports_cloning=True
    ),
    "onnxruntime": BackendSpec(_open_onnx_runtime),
}
