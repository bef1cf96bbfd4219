"""The Segmenter, which resizes frames, runs them on a backend and resizes the masks back."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsFloat

import numpy as np

from fcdn_edge.backends.cuda import require_triton
from fcdn_edge.backends.nvidia.base import GpuBackend
from fcdn_edge.backends.pool import OPEN_STAGE, BackendPool
from fcdn_edge.errors import FcdnError, InputError, require_module
from fcdn_edge.gpu_video.dlpack import is_device_tensor
from fcdn_edge.gpu_video.nvdec import NvdecPixelBuffer
from fcdn_edge.ir.plan import ExtraOutput
from fcdn_edge.onnx_model.serialization import Model
from fcdn_edge.runtime.codecs import CodecMode, DecoderSelector, check_codec_mode
from fcdn_edge.runtime.prediction import Prediction, has_batch_axis, predict_images
from fcdn_edge.runtime.runner import Runner
from fcdn_edge.types import Size
from fcdn_edge.utils.concurrency import defer_exception
from fcdn_edge.utils.sequences import iterate_batches, iterate_index_batches
from fcdn_edge.utils.timing import StageTimer
from fcdn_edge.video.array_source import open_frames_or_source
from fcdn_edge.video.frames import AudioChunk, Frame, Source, apply_stride, check_stride
from fcdn_edge.video.pixels import check_pixel_aspect_ratio, check_rgb_array
from fcdn_edge.video.postprocessor import Postprocessor
from fcdn_edge.video.results import Result
from fcdn_edge.video.sources import SourceLike

if TYPE_CHECKING:
    from fcdn_edge.gpu_video.processor import FrameProcessor


class _Job(NamedTuple):
    """A frame, its index in the source, and the audio between the previous frame and it."""

    frame_index: int
    frame: Frame
    audio_chunks: list[AudioChunk]


class _Batch(NamedTuple):
    """Jobs that have the same input size, and frames in the same memory."""

    input_size: Size
    is_on_device: bool
    jobs: list[_Job]


class Segmenter(Runner):
    """Computes masks for frames of any size. `fcdn_edge.load` creates one.

    Calls are thread-safe. `Runner` describes the attributes, and `select_input_size` returns the
    size at which a frame runs.
    """

    task = "segment"

    def __init__(self, model: Model, backends: BackendPool) -> None:
        super().__init__(model, backends)
        self._frame_processor: FrameProcessor | None = None
        self._processor_lock = threading.Lock()

    def select_input_size(
        self, frame_size: tuple[int, int], pixel_aspect_ratio: SupportsFloat = 1.0
    ) -> Size:
        """Return the (width, height) at which the network runs a frame.

        Args:
            frame_size: The frame's (width, height).
            pixel_aspect_ratio: A pixel's width divided by its height.

        Raises:
            InputError: A side is less than 1, or `pixel_aspect_ratio` is not positive and finite.
        """
        if min(frame_size) < 1:
            raise InputError(f"frame_size must be at least 1x1, got {Size(*frame_size)}")
        check_pixel_aspect_ratio(pixel_aspect_ratio)
        return self.model.metadata.select_input_size(Size(*frame_size), pixel_aspect_ratio)

    def __call__(self, frame: Any, *, pixel_aspect_ratio: float = 1.0) -> Any:
        """Return the class indices of `frame`, as a uint8 [height, width] array.

        The mask of a CUDA tensor is a DeviceArray, and any other mask is a NumPy array. A batch
        gives a list of masks, or [N, height, width] if it is one host array. See `predict` for
        the arguments and errors.
        """
        result = self.predict(frame, pixel_aspect_ratio=pixel_aspect_ratio)
        if isinstance(result, Prediction):
            return result.mask
        masks = [prediction.mask for prediction in result]
        if isinstance(frame, list | tuple) or is_device_tensor(frame):
            return masks
        return np.stack(masks) if masks else np.empty(np.shape(frame)[:3], np.uint8)

    def predict(
        self,
        frame: Any,
        confidence: bool = False,
        probabilities: bool = False,
        *,
        pixel_aspect_ratio: float = 1.0,
    ) -> Any:
        """Return the Prediction of `frame`, or a list of them for a batch.

        Args:
            frame: A uint8 RGB [height, width, 3] array of any size, in host memory, or in GPU
                memory if it supports DLPack. A batch is an [N, height, width, 3] array, or a list
                or tuple of frames, whose sizes may differ.
            confidence: Whether to compute the softmax probability of each pixel's class.
            probabilities: Whether to compute the softmax probability of every class.
            pixel_aspect_ratio: A pixel's width divided by its height.

        Raises:
            InputError: An argument is invalid, or `frame` is on the GPU and either the backend is
                not or more than the mask is requested.
            FcdnError: The segmenter is closed, or the backend failed.
        """
        is_batch = has_batch_axis(frame)
        frames = list(frame) if is_batch else [frame]
        extra_output = "logits" if probabilities else _select_extra_output(confidence)
        if any(map(is_device_tensor, frames)):
            predictions = [
                self._predict_tensor(item, extra_output, pixel_aspect_ratio) for item in frames
            ]
        else:
            images = [np.asarray(item) for item in frames]
            sizes = [check_rgb_array(image.dtype.name, image.shape) for image in images]
            input_sizes = [self.select_input_size(size, pixel_aspect_ratio) for size in sizes]
            predictions = predict_images(
                self.backends, images, input_sizes, extra_output, confidence
            )
        return predictions if is_batch else predictions[0]

    def _predict_tensor(
        self, frame: Any, extra_output: str | None, pixel_aspect_ratio: float
    ) -> Prediction:
        if not is_device_tensor(frame):
            raise InputError("a batch must be entirely in host memory or entirely in GPU memory")
        if extra_output:
            raise InputError(
                "confidence and probabilities require a frame in host memory, got a CUDA array",
                remedy="copy the frame to the host",
            )
        acquire_backend = partial(self._acquire_gpu_backend, pixel_aspect_ratio)
        mask: Any = self.get_frame_processor().segment_tensor(frame, acquire_backend)
        return Prediction(mask)

    @contextmanager
    def _acquire_gpu_backend(
        self, pixel_aspect_ratio: float, frame_size: Size
    ) -> Iterator[GpuBackend]:
        input_size = self.select_input_size(frame_size, pixel_aspect_ratio)
        with self.backends.acquire_backend(input_size) as backend:
            if not isinstance(backend, GpuBackend):
                raise InputError(
                    f"frame is in GPU memory, but the {backend.name} backend runs on the CPU",
                    remedy="copy it to the host, or load the model with a GPU backend",
                )
            yield backend

    def get_frame_processor(self) -> FrameProcessor:
        """Return the processor of frames in device memory, which the first call creates.

        Raises:
            InputError: Triton or a usable GPU is missing.
        """
        with self._processor_lock:
            if self._frame_processor is None:
                require_module("triton", "processing frames on the GPU", "cuda")
                require_triton()
                from fcdn_edge.gpu_video.processor import FrameProcessor

                self._frame_processor = FrameProcessor(len(self.classes))
            return self._frame_processor

    def stream(
        self,
        source: SourceLike | Iterable[Any],
        retry_seconds: float | None = None,
        video_stream: int | None = None,
        *,
        decoder: CodecMode = "auto",
        confidence: bool = False,
        smooth: bool = False,
        stride: int = 1,
    ) -> Generator[Result]:
        """Yield a Result for each frame of `source`. Closing the generator releases the source.

        Args:
            source: A file, a directory, a list of those, a camera, a network stream, or any
                iterable of uint8 RGB [height, width, 3] arrays in host memory.
            retry_seconds: How long to try reconnecting to a live source, by default indefinitely.
            video_stream: The index of the stream to read among each file's video streams, by
                default 0.
            decoder: "auto" to decode in hardware where that agrees with the CPU, or "cpu".
            confidence: Whether the results have `confidence`.
            smooth: Whether each mask is smoothed with those of earlier frames.
            stride: Only the frames whose index is a multiple of `stride` are segmented.

        Raises:
            InputError: `source` cannot be opened.
            FcdnError: A recording is damaged. Every readable frame is yielded first.
        """
        check_codec_mode("decoder", decoder)
        check_stride(stride)
        opened_source = open_frames_or_source(source, retry_seconds, video_stream)
        items = self.segment_source(
            opened_source,
            StageTimer(),
            decoder=decoder,
            confidence=confidence or smooth,
            stride=stride,
        )
        with closing(items):
            results: Iterable[Result] = (item for item in items if isinstance(item, Result))
            if smooth:
                postprocessor = Postprocessor(smooth=True, keep_confidence=confidence)
                results = map(postprocessor.process_result, results)
            yield from results
        if opened_source.problems:
            raise FcdnError("; ".join(opened_source.problems))

    def segment_source(
        self,
        source: Source,
        timer: StageTimer,
        include_audio: bool = False,
        decoder: CodecMode = "auto",
        needs_full_frames: bool = True,
        confidence: bool = False,
        stride: int = 1,
        is_encoding: bool = False,
    ) -> Generator[Result | AudioChunk]:
        """Yield a Result for each frame of an open `source`, in order.

        Args:
            source: The source to read. Its `problems` are left for the caller to report.
            timer: Receives the time of each stage.
            include_audio: Whether a recording's audio chunks are yielded between the results.
            needs_full_frames: If false, the results may have a smaller size than the source.
            decoder, confidence, stride: See `stream`.
            is_encoding: See `DecoderSelector`.
        """
        source.open_packet_decoder = DecoderSelector(
            self, timer, source.is_live, needs_full_frames, decoder, is_encoding
        ).open_decoder
        segment_items = self._segment_live if source.is_live else self._segment_recording
        with closing(source.read(include_audio)) as reader, defer_exception(reader) as items:
            yield from segment_items(apply_stride(items, stride), stride, timer, confidence)

    def segment_frames(
        self,
        frames: Sequence[Frame],
        indices: Sequence[int],
        timer: StageTimer,
        confidence: bool = False,
    ) -> list[Result]:
        """Return the results of `frames`, with `indices`. Frames of one input size are batched."""
        extra_output = _select_extra_output(confidence)
        jobs = [_Job(index, frame, []) for index, frame in zip(indices, frames, strict=True)]
        keys = [self._get_batch_key(job) for job in jobs]
        results: dict[int, Result] = {}
        for offsets in iterate_index_batches(keys, self.backends.batch_size):
            batch = _Batch(*keys[offsets[0]], [jobs[offset] for offset in offsets])
            with timer.measure_stage(OPEN_STAGE):
                self.backends.prepare_backend(batch.input_size, extra_output)
            results.update(
                zip(offsets, self._segment_batch(batch, timer, extra_output), strict=True)
            )
        return [results[offset] for offset in range(len(jobs))]

    def _segment_live(
        self, items: Iterable[Frame | AudioChunk], stride: int, timer: StageTimer, confidence: bool
    ) -> Generator[Result | AudioChunk]:
        """Run one frame at a time on all threads, which minimizes the latency."""
        frames = (item for item in items if isinstance(item, Frame))
        for index, frame in enumerate(frames):
            yield from self.segment_frames([frame], [index * stride], timer, confidence)

    def _segment_recording(
        self, items: Iterable[Frame | AudioChunk], stride: int, timer: StageTimer, confidence: bool
    ) -> Generator[Result | AudioChunk]:
        """Run several batches concurrently, which maximizes the throughput."""
        extra_output = _select_extra_output(confidence)
        final_audio: list[AudioChunk] = []
        all_jobs = _create_jobs(items, stride, final_audio)
        batches = (  # a batch ends early where the input size or the memory changes
            _Batch(*key, jobs)
            for key, group in itertools.groupby(all_jobs, self._get_batch_key)
            for jobs in iterate_batches(group, self.backends.batch_size)
        )

        def segment_with_audio(batch: _Batch) -> list[Result | AudioChunk]:
            results = self._segment_batch(batch, timer, extra_output)
            batch_items: list[Result | AudioChunk] = []
            for job, result in zip(batch.jobs, results, strict=True):
                batch_items += [*job.audio_chunks, result]
            return batch_items

        batch_results = self.backends.map_items(
            segment_with_audio,
            batches,
            attrgetter("input_size"),
            timer=timer,
            extra_output=extra_output,
        )
        with closing(batch_results):
            yield from itertools.chain.from_iterable(batch_results)
        yield from final_audio

    def _get_batch_key(self, job: _Job) -> tuple[Size, bool]:
        """Return the frame's input size, and whether it is in device memory."""
        input_size = self.select_input_size(*job.frame.get_geometry())
        return input_size, isinstance(job.frame.pixels, NvdecPixelBuffer)

    def _segment_batch(
        self, batch: _Batch, timer: StageTimer, extra_output: ExtraOutput | None
    ) -> list[Result]:
        """Return results in device memory if both the frames and the backend are on the GPU."""
        frames = [job.frame for job in batch.jobs]
        indices = [job.frame_index for job in batch.jobs]
        if batch.is_on_device:
            with self.backends.acquire_backend(batch.input_size, extra_output) as backend:
                if isinstance(backend, GpuBackend):
                    with timer.measure_stage("network"):
                        return self.get_frame_processor().segment_frames(backend, frames, indices)
        with timer.measure_stage("resize"):
            images = [frame.resize_to_rgb(batch.input_size) for frame in frames]
        batch_outputs = self.backends.compute_outputs(
            list(map(np.ascontiguousarray, images)), timer, extra_output
        )
        return list(map(Result, frames, indices, batch_outputs))

    def close(self) -> None:
        """Release the backends' threads and device memory. Later calls raise FcdnError."""
        self._frame_processor = None  # Its memory is freed with its last result.
        super().close()


def _select_extra_output(confidence: bool) -> ExtraOutput | None:
    return "confidence" if confidence else None


def _create_jobs(
    items: Iterable[Frame | AudioChunk], stride: int, pending_audio: list[AudioChunk]
) -> Iterator[_Job]:
    """Yield one job per frame, and leave the audio after the last frame in `pending_audio`.

    Audio before the first frame is discarded.
    """
    frame_index = 0
    for item in items:
        if isinstance(item, Frame):
            yield _Job(frame_index, item, pending_audio.copy())
            pending_audio.clear()
            frame_index += stride
        elif frame_index:
            pending_audio.append(item)
