"""Select each step's tile by timing the candidates on the GPU, and verify the selection."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise

import numpy as np

from fcdn_edge.backends.cuda.compiler import get_toolchain_id
from fcdn_edge.backends.cuda.launches import Launch
from fcdn_edge.backends.cuda.tiles import Tile, TileKernels, list_candidate_tiles
from fcdn_edge.backends.nvidia.base import DeviceBuffer
from fcdn_edge.backends.nvidia.driver import CudaDevice
from fcdn_edge.utils.cache import get_cache_path, read_cache, write_cache
from fcdn_edge.utils.progress import create_progress_bar

log = logging.getLogger(__name__)

_LAUNCHES_PER_TIMING = 10  # amortizes the cost of launching a graph
_TIMINGS_PER_TILE = 3
_CHECKSUM_CHUNK_BYTES = 1 << 22


def select_tiles(
    launches: Sequence[Launch], input_buffer: DeviceBuffer, written_buffers: Sequence[DeviceBuffer]
) -> list[Tile]:
    """Return the fastest tile of each launch, from the cache or by timing the candidates.

    If the fastest tiles do not reproduce the reference tiles' features and output exactly on this
    GPU, a warning is logged and the result is the reference tiles.

    Args:
        launches: The network's launches, whose constants are already in device memory.
        input_buffer: The images that the first launch reads. This function overwrites them.
        written_buffers: All buffers that the launches write.
    """
    # Closing this device frees the graphs and the kernels of all candidates.
    with closing(CudaDevice()) as gpu, gpu.activate_context():
        candidates = [list_candidate_tiles(launch, gpu.multiprocessor_count) for launch in launches]
        signatures = [(launch.variant, launch.arguments.dimensions) for launch in launches]
        cache_key = f"{gpu.label} {get_toolchain_id()} {signatures}"
        cache_path = get_cache_path("tuning", cache_key.encode())
        indices = read_cache(cache_path)
        if indices is None:
            log.info("Tuning the kernels for %s, once for this model and size", gpu.label)
            tuner = _Tuner(gpu, launches, candidates, written_buffers)
            indices = tuner.select_indices(input_buffer)
            write_cache(cache_path, indices)
    return [tiles[index] for tiles, index in zip(candidates, indices, strict=True)]


class _Tuner:
    """Runs `launches` with their `candidates`, the first of which are the reference tiles."""

    def __init__(
        self,
        gpu: CudaDevice,
        launches: Sequence[Launch],
        candidates: Sequence[Sequence[Tile]],
        written_buffers: Sequence[DeviceBuffer],
    ) -> None:
        self._gpu = gpu
        self._written_buffers = written_buffers
        self._step_pairs = [
            [(launch, tile) for tile in tiles]
            for launch, tiles in zip(launches, candidates, strict=True)
        ]
        self._kernels = TileKernels(gpu, (pair for pairs in self._step_pairs for pair in pairs))
        self._stream = gpu.create_stream()
        self._chunk = gpu.allocate_pinned_array(_CHECKSUM_CHUNK_BYTES)

    def select_indices(self, input_buffer: DeviceBuffer) -> bytes:
        """Return the index of the selected candidate of each launch."""
        gpu = self._gpu
        address, byte_count = input_buffer
        images = np.random.default_rng(0).integers(0, 256, byte_count, np.uint8)
        images_address = gpu.upload_array(images, self._stream)
        gpu.call("cuMemcpyDtoDAsync", address, images_address, byte_count, self._stream)
        reference_indices = bytes(len(self._step_pairs))
        expected_checksum = self._compute_checksum(reference_indices)
        progress_bar = create_progress_bar("Tuning", self._step_pairs, unit=" steps")
        indices = bytes(self._find_fastest(pairs) for pairs in progress_bar)
        if self._compute_checksum(indices) != expected_checksum:
            log.warning(
                "the tuned kernels differ from the reference kernels on %s, so the cuda backend "
                "uses the slower reference kernels",
                gpu.label,
            )
            return reference_indices
        return indices

    def _find_fastest(self, pairs: Sequence[tuple[Launch, Tile]]) -> int:
        """Return the index of the `(launch, tile)` pair that has the lowest device time."""
        gpu = self._gpu
        stream = self._stream
        graphs = [
            gpu.capture_graph(partial(self._kernels.enqueue, [pair] * _LAUNCHES_PER_TIMING), stream)
            for pair in pairs
        ]
        events = [gpu.create_timing_event() for _ in range(_TIMINGS_PER_TILE * len(graphs) + 1)]
        gpu.call("cuEventRecord", events[0], stream)
        for launch_graph, event in zip(graphs * _TIMINGS_PER_TILE, events[1:], strict=True):
            launch_graph()
            gpu.call("cuEventRecord", event, stream)
        gpu.call("cuStreamSynchronize", stream)
        durations = [gpu.call("cuEventElapsedTime", *interval) for interval in pairwise(events)]
        return int(np.reshape(durations, (_TIMINGS_PER_TILE, -1)).min(0).argmin())

    def _compute_checksum(self, indices: bytes) -> int:
        """Run the network with the candidates at `indices`, and return its buffers' CRC-32."""
        gpu = self._gpu
        stream = self._stream
        selection = [pairs[index] for pairs, index in zip(self._step_pairs, indices, strict=True)]
        # Launches overlap most in a graph, which is also how the backend runs them.
        launch_graph = gpu.capture_graph(partial(self._kernels.enqueue, selection), stream)
        for address, byte_count in self._written_buffers:
            gpu.call("cuMemsetD8Async", address, 0, byte_count, stream)
        launch_graph()
        checksum = 0
        for address, byte_count in self._written_buffers:
            for offset in range(0, byte_count, len(self._chunk)):
                chunk = self._chunk[: byte_count - offset]
                source = address + offset
                gpu.call("cuMemcpyDtoHAsync", chunk.ctypes.data, source, len(chunk), stream)
                gpu.call("cuStreamSynchronize", stream)
                checksum = zlib.crc32(chunk.data, checksum)
        return checksum
