"""The backends that run a quantized plan with Triton kernels, on a GPU or in the interpreter."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import triton

from fcdn_edge.backends.base import Backend, BatchedBackend, Outputs
from fcdn_edge.backends.cuda.compiler import interpret_kernel
from fcdn_edge.backends.cuda.exits import select_exit_outputs, split_by_stage
from fcdn_edge.backends.cuda.launches import Launch, build_launches, validate_batch_size
from fcdn_edge.backends.cuda.tiles import (
    TileKernels,
    compute_grid,
    create_spec,
    select_arguments,
    select_interpreter_tile,
)
from fcdn_edge.backends.cuda.tuning import select_tiles
from fcdn_edge.backends.nvidia.base import GpuBackend
from fcdn_edge.backends.nvidia.driver import CudaDevice
from fcdn_edge.backends.outputs import TASKS, get_output_types, split_batch
from fcdn_edge.errors import InputError
from fcdn_edge.ir.exits import list_exit_thresholds
from fcdn_edge.ir.plan import ExtraOutput, Plan, get_plan_task
from fcdn_edge.types import Size

_MIN_CAPABILITY = 80


def check_capability(gpu: CudaDevice) -> None:
    """Raise InputError if the compute capability of `gpu` is too low for the kernel."""
    if gpu.capability < _MIN_CAPABILITY:
        raise InputError(
            f"the cuda backend needs sm{_MIN_CAPABILITY} or later, got {gpu.label}",
            remedy="use --backend tensorrt",
        )


def open_cuda_backend(
    plan: Plan, size: Size, batch_size: int = 1, extra_output: ExtraOutput | None = None
) -> Backend:
    """Return a backend that runs the quantized `plan` on `batch_size` frames of `size` at a time.

    It runs on the GPU, or in Triton's interpreter if TRITON_INTERPRET=1. It computes
    `extra_output` in addition to the mask.

    Raises:
        InputError: An argument is invalid, or there is no supported GPU.
        FcdnError: Compilation or a driver call failed.
    """
    validate_batch_size(size, batch_size)
    create_backend = InterpretedBackend if triton.knobs.runtime.interpret else create_gpu_backend
    return create_backend(plan, size, batch_size, extra_output)


def create_gpu_backend(
    plan: Plan, size: Size, batch_size: int = 1, extra_output: ExtraOutput | None = None
) -> Backend:
    """Return the backend that runs `plan` on the GPU. See `open_cuda_backend`."""
    backend_class = EarlyExitBackend if list_exit_thresholds(plan) else CudaBackend
    return backend_class(plan, size, batch_size, extra_output)


class CudaBackend(GpuBackend):
    """Runs a quantized plan on the GPU, with one kernel launch per step.

    The first use on a GPU times each step's candidate tiles, and caches the selection.

    Attributes:
        plan: The plan that the backend runs.
        tiles: The selected tile of each step.
    """

    name = "cuda"

    def __init__(
        self, plan: Plan, size: Size, batch_size: int = 1, extra_output: ExtraOutput | None = None
    ) -> None:
        self.plan = plan
        super().__init__(
            size,
            batch_size,
            extra_output,
            class_count=plan[-1].target.channels,
            task=get_plan_task(plan),
            has_early_exits=bool(list_exit_thresholds(plan)),
        )

    def _build_network(self) -> None:
        gpu = self.gpu
        check_capability(gpu)
        output_buffer = self._output_buffers[TASKS[self.task].main_output]
        # Tuning does not compare the extra output, whose rounding depends on the tile.
        written_buffers = [output_buffer]

        def allocate_features(byte_count: int) -> int:
            written_buffers.append(self._allocate_buffer(byte_count))
            return written_buffers[-1].address

        launches = build_launches(
            self.plan,
            self.size,
            self.batch_size,
            self._input_buffer.address,
            output_buffer.address,
            allocate_features,
            partial(gpu.upload_array, stream=self.compute_stream),
            self.extra_output,
            self._output_buffers[self.extra_output].address if self.extra_output else 0,
        )
        gpu.call("cuStreamSynchronize", self.compute_stream)  # tuning uses another stream
        self.tiles = select_tiles(launches, self._input_buffer, written_buffers)
        self._pairs = list(zip(launches, self.tiles, strict=True))
        self._kernels = TileKernels(gpu, self._pairs)

    def _enqueue_network(self, stream: int) -> None:
        self._kernels.enqueue(self._pairs, stream)


class EarlyExitBackend(CudaBackend):
    """Runs one CUDA graph per stage of a plan, until every frame of the batch has exited.

    The host decides after each stage, so `enqueue` and `launch_graph` wait for the stages that run.
    """

    def infer_batch(self, images: Sequence[np.ndarray]) -> list[Outputs]:
        # The stale frames in the rest of a partial batch could run stages that `images` skip.
        padding = [images[0]] * (self.batch_size - len(images))
        return super().infer_batch([*images, *padding])[: len(images)]

    def _capture_network(self) -> None:
        self._stage_graphs = [
            self.gpu.capture_graph(partial(self._kernels.enqueue, pairs), self.compute_stream)
            for pairs in split_by_stage(self.plan, self._pairs)
        ]
        self._stage_logits = self._allocate_host_batch(*self._output_types["logits"])
        self._results = {
            name: self._allocate_host_batch(*output_type)
            for name, output_type in self._output_types.items()
        }
        self._stage_event = self._create_completion_event()

    def launch_graph(self) -> None:
        gpu = self.gpu
        # The previous batch's uploads of `_results` precede the first stage, and so are complete.
        outputs = select_exit_outputs(self.plan, map(self._run_stage, self._stage_graphs))
        for name, array in self._results.items():
            array[:] = outputs[name]
            address, byte_count = self._output_buffers[name]
            gpu.call(
                "cuMemcpyHtoDAsync", address, array.ctypes.data, byte_count, self.compute_stream
            )

    def _run_stage(self, launch_graph: Callable[[], None]) -> np.ndarray:
        """Run one stage, and return its logits, which are valid until the next call."""
        gpu = self.gpu
        stream = self.compute_stream
        launch_graph()
        logits = self._stage_logits
        gpu.call("cuMemcpyDtoHAsync", logits.ctypes.data, *self._output_buffers["logits"], stream)
        gpu.call("cuEventRecord", self._stage_event, stream)
        gpu.call("cuEventSynchronize", self._stage_event)
        return logits


class InterpretedBackend(BatchedBackend):
    """Runs the launches of `CudaBackend` in Triton's interpreter, which is slow but needs no GPU.

    Triton must have been imported with TRITON_INTERPRET=1.
    """

    name = "cuda"

    def __init__(
        self, plan: Plan, size: Size, batch_size: int = 1, extra_output: ExtraOutput | None = None
    ) -> None:
        self.batch_size = batch_size
        self._lock = threading.Lock()
        self._retained_arrays: list[np.ndarray] = []
        self._images = np.zeros((batch_size, size.height, size.width, 3), np.uint8)
        self._plan = plan
        task = get_plan_task(plan)
        class_count = plan[-1].target.channels
        output_types = get_output_types(
            task, size, class_count, extra_output, has_early_exits=False
        )
        self._outputs: Outputs = {
            name: np.zeros((batch_size, *shape), dtype)
            for name, (shape, dtype) in output_types.items()
        }
        self._launches = build_launches(
            plan,
            size,
            batch_size,
            image_address=self._images.ctypes.data,
            output_address=self._outputs[TASKS[task].main_output].ctypes.data,
            allocate_memory=lambda byte_count: self._retain_array(np.zeros(byte_count, np.int8)),
            upload_array=self._retain_array,
            extra_output=extra_output,
            extra_address=self._outputs[extra_output].ctypes.data if extra_output else 0,
        )

    def _retain_array(self, array: np.ndarray) -> int:
        """Keep `array` alive for the backend's lifetime, and return its address."""
        self._retained_arrays.append(array)
        return int(array.ctypes.data)

    def infer_batch(self, images: Sequence[np.ndarray]) -> list[Outputs]:
        """Return the outputs of each of up to `batch_size` uint8 [H, W, 3] images."""
        with self._lock:
            self._images[: len(images)] = images
            if list_exit_thresholds(self._plan):
                stages = split_by_stage(self._plan, self._launches)
                stage_logits = (
                    self._run_launches(stage)["logits"][: len(images)] for stage in stages
                )
                outputs = select_exit_outputs(self._plan, stage_logits)
            else:
                outputs = self._run_launches(self._launches)
            return split_batch(outputs, len(images))

    def _run_launches(self, launches: Sequence[Launch]) -> Outputs:
        for launch in launches:
            tile = select_interpreter_tile(launch)
            spec = create_spec(launch.variant, tile, _MIN_CAPABILITY)
            interpret_kernel(spec, compute_grid(launch, tile), select_arguments(launch))
        return self._outputs
