"""The base class of the backends that run on an NVIDIA GPU."""

from __future__ import annotations

import math
import queue
import threading
import weakref
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, SupportsInt

import numpy as np

from fcdn_edge.backends.base import BatchedBackend, Outputs
from fcdn_edge.backends.nvidia.driver import CudaDevice
from fcdn_edge.backends.outputs import get_output_types, split_batch
from fcdn_edge.errors import InputError
from fcdn_edge.ir.plan import ExtraOutput
from fcdn_edge.types import Size, Task


class DeviceBuffer(NamedTuple):
    """A range of device memory."""

    address: int
    byte_count: int


class _StagingBuffer(NamedTuple):
    """A page-locked array and its device copy. On an integrated GPU, they are the same memory."""

    array: np.ndarray
    device_address: int


class _Slot(NamedTuple):
    """The resources of one `infer_batch` call in progress."""

    images: _StagingBuffer
    outputs: dict[str, _StagingBuffer]
    stream: Any
    completion_event: Any


class GpuBackend(BatchedBackend):
    """A backend that launches one CUDA graph per batch of `batch_size` frames of `size`.

    The graph has fixed input and output buffers, so all batches run in sequence on one stream.
    `enqueue` runs a batch that is in device memory. `infer_batch` adds the transfers from and to
    the host, which overlap with the computation of a concurrent call.

    Attributes:
        task: The task of the model, which determines its outputs.
        extra_output: The output that `infer_batch` returns in addition to the mask.
        gpu: The device that owns all of the backend's resources.
        compute_stream: The stream on which the network runs.
    """

    max_concurrency = 2

    def __init__(
        self,
        size: Size,
        batch_size: int = 1,
        extra_output: ExtraOutput | None = None,
        class_count: int = 0,
        task: Task = "segment",
        has_early_exits: bool = False,
    ) -> None:
        self.size = size
        self.extra_output = extra_output
        self.task = task
        self._output_types = get_output_types(
            task, size, class_count, extra_output, has_early_exits
        )
        self.batch_size = batch_size
        self.gpu = CudaDevice()
        self._finalizer = weakref.finalize(self, self.gpu.close)
        self._enqueue_lock = threading.Lock()
        try:
            with self.gpu.activate_context():
                self._allocate_resources()
                self._build_network()
                self._load_network()
                self._capture_network()
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _build_network(self) -> None:
        """Compile the network, or read it from the cache. The device's context is current."""

    def _load_network(self) -> None:
        """Do any initialization that remains after `_build_network`."""

    @abstractmethod
    def _enqueue_network(self, stream: int) -> None:
        """Enqueue the work that reads `_input_buffer` and writes `_output_buffers` on `stream`."""

    def _capture_network(self) -> None:
        self._graph = self.gpu.capture_graph(self._enqueue_network, self.compute_stream)

    def launch_graph(self) -> None:
        """Enqueue the network on `compute_stream`, with its fixed buffers."""
        self._graph()

    def _allocate_resources(self) -> None:
        gpu = self.gpu
        input_shape = (self.size.height, self.size.width, 3)
        self._input_buffer = self._allocate_buffer(self.batch_size * math.prod(input_shape))
        self._output_buffers = {
            name: self._allocate_buffer(
                self.batch_size * math.prod(shape) * np.dtype(dtype).itemsize
            )
            for name, (shape, dtype) in self._output_types.items()
        }
        self.compute_stream = gpu.create_stream()
        self._ordering_event = gpu.create_event()
        self._free_slots: queue.SimpleQueue[_Slot] = queue.SimpleQueue()
        for _ in range(self.max_concurrency):
            images = self._allocate_staging_buffer(input_shape, "u1")
            outputs = {
                name: self._allocate_staging_buffer(*output_type)
                for name, output_type in self._output_types.items()
            }
            event = self._create_completion_event()
            self._free_slots.put(_Slot(images, outputs, gpu.create_stream(), event))

    def _create_completion_event(self) -> Any:
        # A Jetson's few cores are needed for decoding, and its batches take milliseconds.
        return self.gpu.create_event(is_blocking=self.gpu.is_integrated)

    def _allocate_buffer(self, byte_count: int) -> DeviceBuffer:
        return DeviceBuffer(self.gpu.allocate_memory(byte_count), byte_count)

    def _allocate_host_batch(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """Return a page-locked array [batch_size, *shape]."""
        array = self.gpu.allocate_pinned_array(self.batch_size, *shape, np.dtype(dtype).itemsize)
        return array.view(dtype)[..., 0]

    def _allocate_staging_buffer(self, shape: tuple[int, ...], dtype: str) -> _StagingBuffer:
        array = self._allocate_host_batch(shape, dtype)
        if self.gpu.is_integrated:
            address = int(self.gpu.call("cuMemHostGetDevicePointer", array.ctypes.data, 0))
        else:
            address = self.gpu.allocate_memory(array.nbytes)
        return _StagingBuffer(array, address)

    def enqueue(
        self, input_address: int, output_addresses: Mapping[str, int], stream: SupportsInt
    ) -> None:
        """Enqueue one batch that is in device memory, and return without waiting for it.

        The batch starts after the work that is already on `stream`. Work that is added to `stream`
        later starts after the outputs are written. The caller's buffers must stay allocated until
        then. Any thread can call this method, concurrently with other calls and with `infer_batch`.
        Batches run in the order of the calls, so a busy `stream` also delays later batches. Only
        the cuda backend of a model with early exits waits, because the host selects its exits.

        Args:
            input_address: The device address of contiguous uint8 RGB images,
                [batch_size, height, width, 3].
            output_addresses: The device address for each requested output, by name. "mask" is
                uint8 [batch_size, height, width]. `extra_output` is float32, with the same first
                axis. The TensorRT backend also has "logits", float32
                [1, class_count, height, width], if the model was exported with them. A classifier
                has "logits", float32 [batch_size, class_count], and with early exits, "exit", int32
                [batch_size].
            stream: The handle of a stream in the primary context of the backend's GPU, or 0 for
                the legacy default stream. The stream must not be capturing a graph.

        Raises:
            InputError: An output name is unknown.
            FcdnError: The backend is closed, or a driver call failed.
        """
        if not output_addresses.keys() <= self._output_buffers.keys():
            raise InputError(
                f"output_addresses must have keys from {list(self._output_buffers)}, "
                f"got {list(output_addresses)}"
            )
        gpu = self.gpu

        def copy_memory(target: int, source: int, byte_count: int) -> None:
            gpu.call("cuMemcpyDtoDAsync", target, source, byte_count, self.compute_stream)

        with gpu.activate_context(), self._enqueue_lock:
            gpu.order_streams(int(stream), self.compute_stream, self._ordering_event)
            try:
                input_buffer = self._input_buffer
                copy_memory(input_buffer.address, input_address, input_buffer.byte_count)
                self.launch_graph()
                for name, output_address in output_addresses.items():
                    buffer = self._output_buffers[name]
                    copy_memory(output_address, buffer.address, buffer.byte_count)
            finally:
                # After a failure too, copies that are already enqueued use the caller's buffers.
                gpu.order_streams(self.compute_stream, int(stream), self._ordering_event)

    def infer_batch(self, images: Sequence[np.ndarray]) -> list[Outputs]:
        """Return the outputs of each of up to `batch_size` uint8 RGB [H, W, 3] images.

        Raises:
            FcdnError: The backend is closed, or a driver call failed.
        """
        slot = self._free_slots.get()
        try:
            with self.gpu.activate_context():
                np.stack(images, out=slot.images.array[: len(images)])
                self._enqueue_slot(slot)
                self.gpu.call("cuEventSynchronize", slot.completion_event)
                batch = {name: buffer.array for name, buffer in slot.outputs.items()}
                return split_batch(batch, len(images))
        finally:
            self._free_slots.put(slot)

    def _enqueue_slot(self, slot: _Slot) -> None:
        """Enqueue the upload, inference, download and completion event on the slot's stream."""
        gpu = self.gpu
        images, input_address = slot.images
        stream = slot.stream
        if not gpu.is_integrated:
            gpu.call("cuMemcpyHtoDAsync", input_address, images.ctypes.data, images.nbytes, stream)
        addresses = {name: buffer.device_address for name, buffer in slot.outputs.items()}
        self.enqueue(input_address, addresses, stream)
        if not gpu.is_integrated:
            for array, address in slot.outputs.values():
                gpu.call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, stream)
        gpu.call("cuEventRecord", slot.completion_event, stream)

    def close(self) -> None:
        """Wait for the enqueued batches, then free all device resources. Later calls do nothing."""
        self._finalizer()
