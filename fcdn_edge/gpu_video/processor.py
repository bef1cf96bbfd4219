"""Segment frames that are in device memory, and download only what a consumer reads."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import av
import numpy as np
from av.video.frame import CudaContext

from fcdn_edge.backends.nvidia.base import GpuBackend
from fcdn_edge.errors import FcdnError
from fcdn_edge.gpu_video.dlpack import DeviceArray, export_view, import_tensor
from fcdn_edge.gpu_video.launches import FrameLauncher, KernelLauncher
from fcdn_edge.gpu_video.memory import LEGACY_STREAM, Block, MemoryPool, wrap_block
from fcdn_edge.gpu_video.nvdec import NvdecPixelBuffer
from fcdn_edge.gpu_video.tables import DeviceFrame, describe_rgb_tensor
from fcdn_edge.resizing import resize_frame
from fcdn_edge.types import Size
from fcdn_edge.video.frames import Frame
from fcdn_edge.video.overlay import OverlayRenderer
from fcdn_edge.video.packet_decoders import check_agreement
from fcdn_edge.video.results import Result, count_mask_pixels

# If a program keeps more results than this, the oldest move to the host to free device memory.
MAX_DEVICE_RESULTS = 64
_MAX_CACHED_LAYOUTS = 16
_COUNT_BYTES = np.dtype(np.int32).itemsize


class _DeviceMask(NamedTuple):
    """The network's mask at `address`, which is inside `block`."""

    block: Block
    address: int


class FrameProcessor:
    """Runs the kernels around a GPU backend. Any thread can call its methods.

    Its device resources are freed when neither it nor any of its outputs is referenced.

    Raises:
        InputError: There is no usable GPU.
    """

    def __init__(self, class_count: int) -> None:
        self.pool = MemoryPool()
        self._class_count = class_count
        self._get_launcher = lru_cache(_MAX_CACHED_LAYOUTS)(
            partial(FrameLauncher, KernelLauncher(self.pool))
        )
        self._results: WeakValueDictionary[int, DeviceResult] = WeakValueDictionary()
        self._result_keys = itertools.count()
        self._results_lock = threading.Lock()

    @cached_property
    def cuda_context(self) -> CudaContext:
        """FFmpeg's handle of the primary context, which all frames for NVENC share."""
        return CudaContext()

    def segment_frames(
        self, backend: GpuBackend, frames: Sequence[Frame], indices: Sequence[int]
    ) -> list[Result]:
        """Return the results of at most `backend.batch_size` frames from NVDEC, with `indices`.

        Only their class counts are downloaded, and their confidence if `backend` computes it.
        """
        device_frames = [get_device_frame(frame) for frame in frames]
        launchers = [self._get_launcher(frame.layout, backend.size) for frame in device_frames]
        images, masks = self._allocate_network_buffers(backend)
        counts_block = self.pool.allocate_block(_COUNT_BYTES * self._class_count * len(frames))
        confidence_block = None
        if backend.extra_output == "confidence":
            pixel_count = backend.batch_size * backend.size.width * backend.size.height
            confidence_block = self.pool.allocate_block(4 * pixel_count)
        with self.pool.acquire_stream(after=LEGACY_STREAM) as stream:
            addresses = _enqueue_network(
                backend, launchers, device_frames, images, masks, stream, confidence_block
            )
            confidences: Sequence[np.ndarray | None] = [None] * len(frames)
            if confidence_block:
                shape = (len(frames), backend.size.height, backend.size.width)
                confidences = list(
                    self.pool.enqueue_download(confidence_block.address, shape, np.float32, stream)
                )
            counts = self._enqueue_counting(launchers, addresses, counts_block, stream)
        results = [
            DeviceResult(self, frame, index, launcher, _DeviceMask(masks, address), *host_arrays)
            for frame, index, launcher, address, *host_arrays in zip(
                frames,
                indices,
                launchers,
                addresses,
                counts.astype(np.int64),
                confidences,
                strict=True,
            )
        ]
        self._limit_device_results(results)
        return list(results)

    def segment_tensor(
        self, tensor: Any, acquire_backend: Callable[[Size], AbstractContextManager[GpuBackend]]
    ) -> DeviceArray:
        """Return the mask of `tensor`, a uint8 RGB [H, W, 3] DLPack array with any strides.

        The call returns when the mask is complete, so the caller may then modify `tensor`.

        Args:
            tensor: The frame, in device memory.
            acquire_backend: Provides the backend for a frame size.

        Raises:
            InputError: `tensor` is invalid.
        """
        with self.pool.acquire_stream(spin=True) as stream:
            frame = describe_rgb_tensor(import_tensor(tensor, int(stream)))
            size = frame.layout.size
            with acquire_backend(size) as backend:
                launcher = self._get_launcher(frame.layout, backend.size)
                images, masks = self._allocate_network_buffers(backend)
                output = self.pool.allocate_exported_block(size.width * size.height)
                _enqueue_network(backend, [launcher], [frame], images, masks, stream)
                launcher.enqueue_upsampling(masks.address, output, stream)
        return DeviceArray(self.pool, output, (size.height, size.width))

    def check_kernels(self, frame: DeviceFrame, image: np.ndarray, input_size: Size) -> None:
        """Raise FcdnError unless the kernels agree on `frame` with the CPU on its RGB `image`."""
        pool = self.pool
        launcher = self._get_launcher(frame.layout, input_size)
        expected_input = resize_frame(image, input_size)
        test_mask = expected_input[..., 1] % self._class_count
        mask_block = pool.upload_array(test_mask)
        input_block = pool.allocate_block(expected_input.nbytes)
        counts_block = pool.allocate_block(_COUNT_BYTES * self._class_count)
        with pool.acquire_stream(after=LEGACY_STREAM) as stream:
            launcher.enqueue_preprocessing(frame, input_block.address, stream)
            (counts,) = self._enqueue_counting(
                [launcher], [mask_block.address], counts_block, stream
            )
        actual_input = pool.download_array(input_block.address, expected_input.shape)
        check_agreement(actual_input, expected_input, "the network's first inputs")
        if not np.array_equal(
            counts, count_mask_pixels(test_mask, launcher.size, self._class_count)
        ):
            raise FcdnError("the first class counts differ from the CPU's")

    def _allocate_network_buffers(self, backend: GpuBackend) -> tuple[Block, Block]:
        """Return memory for one batch of images and one batch of masks."""
        pixel_count = backend.batch_size * backend.size.width * backend.size.height
        return self.pool.allocate_block(3 * pixel_count), self.pool.allocate_block(pixel_count)

    def _enqueue_counting(
        self, launchers: list[FrameLauncher], mask_addresses: list[int], block: Block, stream: Any
    ) -> np.ndarray:
        """Return the int32 [frames, classes] array that `stream` will fill, through `block`."""
        shape = (len(launchers), self._class_count)
        row_bytes = _COUNT_BYTES * self._class_count
        self.pool.gpu.call("cuMemsetD8Async", block.address, 0, row_bytes * shape[0], stream)
        for index, (launcher, address) in enumerate(zip(launchers, mask_addresses, strict=True)):
            launcher.enqueue_counting(address, block.address + index * row_bytes, shape[1], stream)
        return self.pool.enqueue_download(block.address, shape, np.int32, stream)

    def _limit_device_results(self, new_results: list[DeviceResult]) -> None:
        with self._results_lock:
            for result in new_results:
                self._results[next(self._result_keys)] = result
            excess_count = max(len(self._results) - MAX_DEVICE_RESULTS, 0)
            keys = list(itertools.islice(self._results, excess_count))
            old_results = [self._results.pop(key, None) for key in keys]
        for result in filter(None, old_results):
            result.move_to_host()


def get_device_frame(frame: Frame) -> DeviceFrame:
    """Return the surface of a frame from NVDEC."""
    assert isinstance(frame.pixels, NvdecPixelBuffer) and frame.pixels.device_frame
    return frame.pixels.device_frame


def _enqueue_network(
    backend: GpuBackend, launchers: list[FrameLauncher], frames: list[DeviceFrame], images: Block,
    masks: Block, stream: Any, confidence_block: Block | None = None,
) -> list[int]:  # fmt: skip
    """Enqueue preprocessing and the network, and return the address of each frame's mask."""
    offsets = [index * backend.size.width * backend.size.height for index in range(len(frames))]
    for launcher, frame, offset in zip(launchers, frames, offsets, strict=True):
        launcher.enqueue_preprocessing(frame, images.address + 3 * offset, stream)
    output_addresses = {"mask": masks.address}
    if confidence_block:
        output_addresses["confidence"] = confidence_block.address
    backend.enqueue(images.address, output_addresses, stream)
    return [masks.address + offset for offset in offsets]


class DeviceResult(Result):
    """A result in device memory. Reading `frame` or `mask` downloads it, once."""

    def __init__(
        self, processor: FrameProcessor, source_frame: Frame, index: int, launcher: FrameLauncher,
        device_mask: _DeviceMask, pixel_counts: np.ndarray, confidence: np.ndarray | None,
    ) -> None:  # fmt: skip
        self.source_frame = source_frame
        self.index = index
        self._processor = processor
        self._launcher = launcher
        self._pixel_counts = pixel_counts
        # The copy releases the page-locked block.
        self._network_confidence = None if confidence is None else confidence.copy()
        self._lock = threading.RLock()
        self._device_mask: _DeviceMask | None = device_mask

    @property
    def input_size(self) -> Size:
        return self._launcher.input_size

    @cached_property
    def network_outputs(self) -> dict[str, np.ndarray]:  # type: ignore[override]
        confidence = self._network_confidence
        extra_outputs = {} if confidence is None else {"confidence": confidence}
        return {"mask": self._network_mask, **extra_outputs}

    @cached_property
    def _network_mask(self) -> np.ndarray:
        with self._lock:
            assert self._device_mask
            pool = self._processor.pool
            return pool.download_array(self._device_mask.address, self.input_size[::-1]).copy()

    def count_class_pixels(self, class_count: int) -> np.ndarray:
        return self._pixel_counts

    def draw_device_overlay(
        self, renderer: OverlayRenderer, download: bool
    ) -> av.VideoFrame | None:
        pool = self._processor.pool
        width, height = self._launcher.even_size
        shape = (height * 3 // 2, width)
        with self._lock:
            if not self._device_mask:
                return None
            output = pool.allocate_block(shape[0] * width)
            frame = get_device_frame(self.source_frame)
            with pool.acquire_stream() as stream:
                mask_address = self._device_mask.address
                self._launcher.enqueue_overlay(frame, mask_address, renderer, output, stream)
                if download:
                    planes = pool.enqueue_download(output.address, shape, np.uint8, stream)
                    return av.VideoFrame.from_numpy_buffer(planes, "nv12")
        capsules = tuple(map(export_view, np.split(wrap_block(output, shape), [height])))
        return av.VideoFrame.from_dlpack(
            capsules, "nv12", cuda_context=self._processor.cuda_context
        )

    def move_to_host(self) -> None:
        """Download the frame and the mask, and release their device memory."""
        with self._lock:
            _ = self._network_mask
            self._device_mask = None
            assert isinstance(self.source_frame.pixels, NvdecPixelBuffer)
            self.source_frame.pixels.move_to_host()
