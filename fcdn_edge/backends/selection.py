"""Open a backend by name, and the policy by which "auto" selects one."""

from __future__ import annotations

import logging
from contextlib import closing, suppress

from fcdn_edge.backends import BACKEND_NAMES
from fcdn_edge.backends.base import Backend, Outputs, measure_latency
from fcdn_edge.backends.cuda import require_triton
from fcdn_edge.backends.nvidia.driver import CudaDevice, has_nvidia_gpu
from fcdn_edge.backends.outputs import measure_agreement
from fcdn_edge.backends.registry import BACKENDS, BackendSpec
from fcdn_edge.backends.tensorrt.builder import TensorRtBuilder
from fcdn_edge.errors import FcdnError, InputError
from fcdn_edge.onnx_model.serialization import Model
from fcdn_edge.synthetic.scene import StreetScene
from fcdn_edge.utils.cache import get_cache_path, read_cache, write_cache

log = logging.getLogger(__name__)

# The minimum `measure_agreement` of the cuda backend with each reference backend. ONNX Runtime
# rounds some ties differently.
MIN_AGREEMENT = {"cpu": 0.999, "onnxruntime": 0.98}


def check_backend_options(model: Model, name: str, threads: int | None, batch_size: int) -> None:
    """Raise InputError if `name` is unknown, or that backend rejects the other arguments."""
    if name not in BACKEND_NAMES:
        raise InputError(f"backend must be one of {', '.join(BACKEND_NAMES)}, got {name!r}")
    if threads is not None and threads < 1:
        raise InputError(f"threads must be at least 1, got {threads}")
    spec = BACKENDS.get(name)  # None for "auto"
    if batch_size != 1 and not (spec and spec.supports_batch):
        alternatives = [key for key, other in BACKENDS.items() if other.supports_batch]
        raise InputError(
            f"batch must be 1 for the {name} backend, got {batch_size}",
            remedy=f"use --backend {' or '.join(alternatives)}",
        )
    if spec and not _supports_model(spec, model):
        metadata = model.metadata
        requirement = "a fully INT8 model"
        if metadata.float_steps:
            description = f"keeps {len(metadata.float_steps)} steps in floating point"
        elif metadata.precision == "int8":
            requirement = "a model that stores its integer plan"
            description = "was exported for DeepStream, which omits the plan"
        else:
            description = f"is {metadata.precision}"
        alternatives = sorted(
            key for key, other in BACKENDS.items() if _supports_model(other, model)
        )
        raise InputError(
            f"the {name} backend requires {requirement}, but this one {description}",
            remedy=f"use --backend {' or '.join(alternatives)}",
        )


def open_backend(
    model: Model, name: str = "auto", threads: int | None = None, batch: int = 1
) -> Backend:
    """Return the backend `name`, opened at exactly `model.metadata.size`.

    Args:
        model: The model to run.
        name: One of BACKEND_NAMES. "auto" opens the cuda backend if it passes validation, and
            otherwise the backend of `open_fallback_backend`.
        threads: The number of CPU threads, by default one per usable core.
        batch: The maximum number of images per `infer_batch` call.

    Raises:
        InputError: An argument is invalid, or the backend cannot run `model` on this machine.
        FcdnError: The backend failed to build or load the model.
    """
    check_backend_options(model, name, threads, batch)
    if name == "auto":
        return _open_validated_cuda(model, threads) or open_fallback_backend(model, threads)
    return BACKENDS[name].open(model, threads, batch)


def list_available_backends(model: Model) -> list[str]:
    """Return the names of the backends that support `model` and that this machine can run."""
    return [
        name
        for name, spec in BACKENDS.items()
        if _is_usable(spec, model) and (not spec.requires_gpu or has_nvidia_gpu())
    ]


def _supports_model(spec: BackendSpec, model: Model) -> bool:
    return model.is_fully_quantized or not spec.requires_full_int8


def _is_usable(spec: BackendSpec, model: Model) -> bool:
    return _supports_model(spec, model) and spec.is_available()


def select_cpu_backend(model: Model) -> str:
    """Return the name of the fastest backend that runs `model` on this machine's CPU."""
    return next(
        name for name, spec in BACKENDS.items() if not spec.requires_gpu and _is_usable(spec, model)
    )


def resolve_backend_name(model: Model, name: str) -> str:
    """Return `name`, replacing "auto" with a CPU backend's name if there is no NVIDIA GPU.

    With a GPU, "auto" is returned unchanged, because only opening a backend can resolve it.
    """
    return select_cpu_backend(model) if name == "auto" and not has_nvidia_gpu() else name


def open_fallback_backend(model: Model, threads: int | None) -> Backend:
    """Return the tensorrt backend if it opens, and otherwise the fastest CPU backend."""
    if has_nvidia_gpu():
        try:
            return open_backend(model, "tensorrt")
        except FcdnError as error:
            log.warning("this machine has an NVIDIA GPU, but the CPU will be used: %s", error)
    return open_backend(model, select_cpu_backend(model), threads)


def _open_validated_cuda(model: Model, threads: int | None) -> Backend | None:
    """Return the cuda backend if it passes `_validate_cuda`, whose result is cached, else None."""
    if "cuda" not in list_available_backends(model):
        return None
    try:
        base_model = model.with_extra_output(None)  # so that every output has the same backend
        cache_key = _describe_environment(threads).encode() + base_model.graph
        cache_path = get_cache_path("tuning", cache_key)
        cached_result = read_cache(cache_path)
        if cached_result is None:
            cached_result = bytes([_validate_cuda(base_model, threads)])
            write_cache(cache_path, cached_result)
        return open_backend(model, "cuda") if any(cached_result) else None
    except FcdnError as error:
        log.warning("the cuda backend is not used: %s", error)
        return None


def _describe_environment(threads: int | None) -> str:
    """Return everything other than the model on which the result of `_validate_cuda` depends."""
    require_triton()
    from fcdn_edge.backends.cuda.compiler import get_toolchain_id

    with closing(CudaDevice()) as gpu:
        components = [gpu.label, get_toolchain_id(), str(threads)]
    with suppress(InputError):
        components.append(TensorRtBuilder().label)
    return " ".join(components)


def _validate_cuda(model: Model, threads: int | None) -> bool:
    """Return whether the cuda backend matches the CPU's output and has the lowest latency."""
    log.info("Comparing the backends, once for this model and GPU")
    size = model.metadata.size
    reference_name = select_cpu_backend(model)
    frame, _ = StreetScene(0).render(0, size)
    outputs: dict[str, Outputs] = {}
    latencies: dict[str, float] = {}

    def measure_backend(name: str) -> None:
        with closing(open_backend(model, name, threads)) as backend:
            outputs[name] = backend.infer(frame)
            latencies[name] = measure_latency(backend, size)

    measure_backend("cuda")
    measure_backend(reference_name)
    agreement = measure_agreement(model.metadata.task, outputs["cuda"], outputs[reference_name])
    if agreement < MIN_AGREEMENT[reference_name]:
        log.warning(
            "the cuda backend is not used: its output's agreement with the %s backend's is %.1f%%",
            reference_name,
            100 * agreement,
        )
        return False
    with suppress(FcdnError):
        measure_backend("tensorrt")
    summary = ", ".join(f"{name} {1e3 * seconds:.2f}" for name, seconds in latencies.items())
    log.info("ms per frame: %s", summary)
    return latencies["cuda"] == min(latencies.values())
