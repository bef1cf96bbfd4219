"""The Classifier, which prepares images and frames, and runs them on a backend."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, SupportsFloat, TypeVar

import numpy as np

from fcdn_edge.backends.base import Outputs
from fcdn_edge.errors import FcdnError, InputError
from fcdn_edge.gpu_video.dlpack import is_device_tensor
from fcdn_edge.resizing import prepare_classifier_input
from fcdn_edge.runtime.codecs import CodecMode, DecoderSelector, check_codec_mode
from fcdn_edge.runtime.prediction import has_batch_axis
from fcdn_edge.runtime.runner import Runner
from fcdn_edge.utils.concurrency import defer_exception
from fcdn_edge.utils.sequences import iterate_batches
from fcdn_edge.utils.timing import StageTimer
from fcdn_edge.video.array_source import open_frames_or_source
from fcdn_edge.video.classifications import Classification, FrameClassification
from fcdn_edge.video.frames import Frame, Source, apply_stride, check_stride
from fcdn_edge.video.pixels import check_pixel_aspect_ratio, check_rgb_array
from fcdn_edge.video.sources import SourceLike

Item = TypeVar("Item")


class Classifier(Runner):
    """Classifies images of any size. `fcdn_edge.load` creates one.

    Calls are thread-safe. `Runner` describes the attributes. Every image runs at `size`.
    """

    task = "classify"

    @property
    def exit_count(self) -> int:
        """The number of exits at which an image can stop."""
        return len(self.model.metadata.exit_thresholds) + 1

    def __call__(self, image: Any, *, pixel_aspect_ratio: float = 1.0) -> Any:
        """Return the Classification of `image`, or a list of them for a batch.

        Args:
            image: A uint8 RGB [height, width, 3] array of any size, in host memory. A batch is an
                [N, height, width, 3] array, or a list or tuple of images, whose sizes may differ.
            pixel_aspect_ratio: A pixel's width divided by its height.

        Raises:
            InputError: An argument is invalid.
            FcdnError: The classifier is closed, or the backend failed.
        """
        check_pixel_aspect_ratio(pixel_aspect_ratio)
        prepare_input = partial(self.prepare_input, pixel_aspect_ratio=pixel_aspect_ratio)
        if has_batch_axis(image):
            return list(self.classify_items(map(_convert_image, image), prepare_input))
        ((_, outputs),) = self._infer_batch([_convert_image(image)], prepare_input, StageTimer())
        return Classification(outputs, self.classes.names)

    def prepare_input(
        self, image: np.ndarray, pixel_aspect_ratio: SupportsFloat = 1.0
    ) -> np.ndarray:
        """Return the network's input for the uint8 RGB `image`: resized, and cropped if needed."""
        crop_fraction = self.model.metadata.crop_fraction
        return prepare_classifier_input(image, self.size, crop_fraction, float(pixel_aspect_ratio))

    def classify_items(
        self, items: Iterable[Item], prepare_input: Callable[[Item], np.ndarray]
    ) -> Generator[Classification]:
        """Yield the classification of each `prepare_input(item)`, which runs on a worker thread."""
        with closing(self._infer_concurrently(items, prepare_input, StageTimer())) as pairs:
            yield from (Classification(outputs, self.classes.names) for _, outputs in pairs)

    def stream(
        self,
        source: SourceLike | Iterable[Any],
        retry_seconds: float | None = None,
        video_stream: int | None = None,
        *,
        decoder: CodecMode = "auto",
        stride: int = 1,
    ) -> Generator[FrameClassification]:
        """Yield a result for each frame of `source`. Closing the generator releases the source.

        `Segmenter.stream` describes the arguments and the errors.
        """
        check_codec_mode("decoder", decoder)
        check_stride(stride)
        opened_source = open_frames_or_source(source, retry_seconds, video_stream)
        yield from self.classify_source(opened_source, StageTimer(), decoder, stride)
        if opened_source.problems:
            raise FcdnError("; ".join(opened_source.problems))

    def classify_source(
        self, source: Source, timer: StageTimer, decoder: CodecMode, stride: int
    ) -> Generator[FrameClassification]:
        """Yield a result for each frame of an open `source`. See `Segmenter.segment_source`."""
        source.open_packet_decoder = DecoderSelector(
            None, timer, source.is_live, needs_full_frames=True, mode=decoder
        ).open_decoder

        def prepare_frame(frame: Frame) -> np.ndarray:
            return self.prepare_input(frame.to_rgb(), frame.get_geometry()[1])

        with closing(source.read()) as reader, defer_exception(reader) as items:
            frames = (item for item in apply_stride(items, stride) if isinstance(item, Frame))
            if source.is_live:  # Reading ahead would add latency.
                pairs = (self._infer_batch([frame], prepare_frame, timer)[0] for frame in frames)
            else:
                pairs = self._infer_concurrently(frames, prepare_frame, timer)
            with closing(pairs):
                for index, (frame, outputs) in zip(itertools.count(0, stride), pairs):
                    yield FrameClassification(frame, index, outputs, self.classes.names, self.size)

    def _infer_concurrently(
        self, items: Iterable[Item], prepare_input: Callable[[Item], np.ndarray], timer: StageTimer
    ) -> Generator[tuple[Item, Outputs]]:
        batch_results = self.backends.map_items(
            lambda batch: self._infer_batch(batch, prepare_input, timer),
            iterate_batches(iter(items), self.backends.batch_size),
            lambda _: self.size,
        )
        with closing(batch_results):
            yield from itertools.chain.from_iterable(batch_results)

    def _infer_batch(
        self, items: Sequence[Item], prepare_input: Callable[[Item], np.ndarray], timer: StageTimer
    ) -> list[tuple[Item, Outputs]]:
        with timer.measure_stage("resize"):
            images = list(map(prepare_input, items))
        return list(zip(items, self.backends.compute_outputs(images, timer), strict=True))


def _convert_image(image: Any) -> np.ndarray:
    """Return a caller's `image` as an array, or raise InputError unless it is uint8 RGB."""
    if is_device_tensor(image):
        raise InputError(
            "a classifier requires an image in host memory, got a CUDA array",
            remedy="copy the image to the host",
        )
    array = np.asarray(image)
    check_rgb_array(array.dtype.name, array.shape)
    return array
