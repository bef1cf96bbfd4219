"""The interface that every backend implements, and the measurement of a backend's latency."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from fcdn_edge.types import Size
from fcdn_edge.utils.timing import time_interleaved

Outputs = dict[str, np.ndarray]  # the tensors of one frame, by their names in the ONNX graph


class Backend(ABC):
    """Runs one model at one input size. Inference is thread-safe.

    Attributes:
        name: The backend's key in `registry.BACKENDS`.
        max_concurrency: The number of concurrent calls up to which throughput increases.
        batch_size: The maximum number of images per `infer_batch` call.
    """

    name: str
    max_concurrency = 1
    batch_size = 1

    @abstractmethod
    def infer(self, image: np.ndarray) -> Outputs:
        """Run the network on `image`, a uint8 RGB [height, width, 3] array at the input size.

        Returns:
            Newly allocated arrays, by output name. Segmentation has "mask", which holds the class
            indices as uint8 [height, width], and the `extra_output` of the backend's model. A
            classifier has "logits", float32 [classes], and with early exits, the int32 "exit".
        """

    def infer_batch(self, images: Sequence[np.ndarray]) -> list[Outputs]:
        """Return the result of `infer` for each of at most `batch_size` images."""
        return [self.infer(image) for image in images]

    def clone_at_size(self, size: Size) -> Backend | None:
        """Return a backend for `size` that shares this one's weights, or None if unsupported."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release threads and device memory."""


class BatchedBackend(Backend):
    """A backend that implements `infer_batch`, and runs `infer` as a batch of one."""

    @abstractmethod
    def infer_batch(self, images: Sequence[np.ndarray]) -> list[Outputs]: ...

    def infer(self, image: np.ndarray) -> Outputs:
        return self.infer_batch([image])[0]


def measure_latency(backend: Backend, size: Size, seconds: float = 0.3) -> float:
    """Return the median seconds per `backend.infer` call on a gray image of `size`.

    After one warm-up call, calls are timed for at least `seconds`.
    """
    image = np.full((size.height, size.width, 3), 128, np.uint8)
    durations = time_interleaved({"infer": lambda: backend.infer(image)}, 1, seconds)["infer"]
    return float(np.median(durations))
