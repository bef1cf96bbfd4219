"""Shares one Segmenter among several cameras, and batches their newest frames."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fcdn_edge.backends.pool import OPEN_STAGE
from fcdn_edge.errors import FcdnError, InputError
from fcdn_edge.runtime.codecs import CodecMode, DecoderSelector, check_codec_mode
from fcdn_edge.runtime.segmenter import Segmenter
from fcdn_edge.types import Size
from fcdn_edge.utils.timing import StageTimer
from fcdn_edge.video.camera import Camera
from fcdn_edge.video.frames import Frame, apply_stride, check_stride
from fcdn_edge.video.results import Result

if TYPE_CHECKING:
    from typing_extensions import Self

log = logging.getLogger(__name__)

_WORKER_COUNT = 2  # One batch is converted and resized while the other is in the network.
_READER_TIMEOUT_SECONDS = 2.5  # A reader that is still connecting outlives the scheduler.


@dataclass(eq=False)
class CameraSlot:
    """The state of one camera, which the scheduler's condition protects.

    Attributes:
        camera: The source.
        timer: Receives the camera's share of the time of each batch.
        error: The failure that ended the camera, or None.
        frame: The newest frame that is not in a batch.
        input_size: The size at which `frame` runs.
        results: The results that the consumer has not taken, at most two.
        is_in_batch: Whether one of its frames is being segmented.
        is_stopped: Whether its later frames are discarded.
        frame_count: The number of frames that were scheduled.
    """

    camera: Camera
    timer: StageTimer = field(default_factory=StageTimer)
    error: Exception | None = None
    frame: Frame | None = None
    input_size: Size | None = None
    results: deque[Result] = field(default_factory=deque)
    is_in_batch: bool = False
    is_stopped: bool = False
    frame_count: int = 0

    @property
    def can_start_batch(self) -> bool:
        """Whether it has a frame to schedule, and its consumer has taken every result."""
        return self.can_join_batch and not self.results

    @property
    def can_join_batch(self) -> bool:
        """Whether its frame can fill a batch that another camera starts.

        Its previous result may still be pending. Otherwise, the cameras of a batch that has just
        ended would miss the next one, and two cameras would alternate in batches of one.
        """
        return self.frame is not None and not self.is_in_batch and len(self.results) <= 1

    @property
    def is_finished(self) -> bool:
        """Whether it has no further result."""
        return self.is_stopped and not (self.frame or self.is_in_batch or self.results)


_Batch = list[tuple[CameraSlot, Frame]]


class CameraScheduler:
    """Reads each camera on its own thread, and segments the frames in round-robin order.

    A batch holds the frames that are ready, so it never waits for a camera. A camera has at most
    one frame in progress, so a slow consumer makes only that camera drop frames. The threads run
    during a `with` block, in which the calling thread must call `wait_until`.

    Args:
        segmenter: The shared model.
        slots: The cameras.
        decoder: See `Segmenter.stream`, also for `confidence` and `stride`.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        slots: Sequence[CameraSlot],
        decoder: CodecMode = "auto",
        confidence: bool = False,
        stride: int = 1,
    ) -> None:
        check_codec_mode("decoder", decoder)
        check_stride(stride)
        self._segmenter = segmenter
        self._queue = list(slots)  # least recently scheduled first
        self._confidence = confidence
        self._stride = stride
        self._state_changed = threading.Condition()
        self._opened_sizes: set[Size | None] = set()
        self._running_batch_count = 0
        self._is_closed = False
        self._fatal_error: BaseException | None = None
        self._readers = [create_thread(self._run_reader, slot) for slot in slots]
        self._workers = [create_thread(self._run_worker) for _ in range(_WORKER_COUNT)]
        for slot in slots:
            selector = DecoderSelector(
                segmenter, slot.timer, is_live=True, needs_full_frames=True, mode=decoder
            )
            slot.camera.open_packet_decoder = selector.open_decoder

    def __enter__(self) -> Self:
        for thread in (*self._readers, *self._workers):
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._state_changed:
            self._is_closed = True
            for slot in self._queue:
                self.stop_camera(slot)
        for worker in self._workers:
            worker.join()
        with self._state_changed:
            for slot in self._queue:  # Ctrl-C can abandon a batch that `wait_until` has taken.
                slot.is_in_batch = False
            self._state_changed.notify_all()
        deadline = time.monotonic() + _READER_TIMEOUT_SECONDS
        for reader in self._readers:
            reader.join(max(0, deadline - time.monotonic()))

    def stop_camera(self, slot: CameraSlot, error: Exception | None = None) -> None:
        """Disconnect the camera of `slot`, and record and log the `error` that ended it, if any."""
        with self._state_changed:
            if error and not slot.error:
                slot.error = error
                log.warning("camera %s has stopped: %s", slot.camera.name, error)
            slot.is_stopped = True
            slot.frame = None
            slot.camera.request_stop()
            self._state_changed.notify_all()

    def wait_until(self, predicate: Callable[[], object]) -> None:
        """Block until `predicate()` is true, and meanwhile run the first batch of each input size.

        That batch opens a backend, which can take minutes. On the calling thread, Ctrl-C can
        interrupt it, and the workers continue with the other sizes.

        Raises:
            FcdnError: The backend failed.
        """
        while True:
            with self._state_changed:
                self._state_changed.wait_for(
                    lambda: self._fatal_error or predicate() or self._select_slots(is_opened=False)
                )
                if self._fatal_error:
                    raise self._fatal_error
                slots = self._select_slots(is_opened=False)
                if not slots:
                    return
                input_size = slots[0].input_size
                batch = self._take_batch(slots)
            self._segment_batch(batch)
            with self._state_changed:
                self._opened_sizes.add(input_size)
                self._state_changed.notify_all()

    def take_result(self, slot: CameraSlot) -> Result | None:
        """Remove and return the oldest result of `slot`, or return None if it has none."""
        with self._state_changed:
            self._state_changed.notify_all()
            return slot.results.popleft() if slot.results else None

    def iterate_results(self, slot: CameraSlot) -> Generator[Result]:
        """Yield the results of one camera until it stops. Call it on that camera's own thread."""
        while True:
            with self._state_changed:
                self._state_changed.wait_for(lambda: slot.results or slot.is_finished)
            if (result := self.take_result(slot)) is None:
                return
            yield result

    def _run_reader(self, slot: CameraSlot) -> None:
        try:
            with closing(slot.camera.read()) as frames:
                for frame in apply_stride(frames, self._stride):
                    assert isinstance(frame, Frame)
                    input_size = self._segmenter.select_input_size(*frame.get_geometry())
                    with self._state_changed:
                        if slot.is_stopped:
                            return
                        slot.camera.dropped_count += slot.frame is not None
                        slot.frame = frame
                        slot.input_size = input_size
                        self._state_changed.notify_all()
        except FcdnError as error:
            self.stop_camera(slot, error)
        except Exception as error:
            self.abort_run(error)

    def abort_run(self, error: BaseException) -> None:
        """Make `wait_until` raise `error`, which is not specific to one camera."""
        with self._state_changed:
            self._fatal_error = self._fatal_error or error
            self._state_changed.notify_all()

    def _select_slots(self, is_opened: bool) -> list[CameraSlot]:
        """Return the next batch's slots, among those whose backend `is_opened` or is not."""
        for first_slot in self._queue:
            input_size = first_slot.input_size
            if first_slot.can_start_batch and (input_size in self._opened_sizes) == is_opened:
                other_slots = [
                    slot
                    for slot in self._queue
                    if slot is not first_slot
                    and slot.can_join_batch
                    and slot.input_size == input_size
                ]
                return [first_slot, *other_slots][: self._segmenter.backends.batch_size]
        return []

    def _has_next_batch(self) -> bool:
        # A partial batch costs as much as a full one, so it grows while the backend is busy.
        min_count = self._segmenter.backends.batch_size if self._running_batch_count else 1
        return len(self._select_slots(is_opened=True)) >= min_count

    def _take_batch(self, slots: list[CameraSlot]) -> _Batch:
        batch = []
        for slot in slots:
            assert slot.frame
            batch.append((slot, slot.frame))
            slot.frame = None
            slot.is_in_batch = True
            self._queue.remove(slot)
            self._queue.append(slot)
        return batch

    def _run_worker(self) -> None:
        try:
            while True:
                with self._state_changed:
                    self._state_changed.wait_for(lambda: self._is_closed or self._has_next_batch())
                    if self._is_closed:
                        return
                    batch = self._take_batch(self._select_slots(is_opened=True))
                    self._running_batch_count += 1
                self._segment_batch(batch)
                with self._state_changed:
                    self._running_batch_count -= 1
        except Exception as error:
            self.abort_run(error)

    def _segment_batch(self, batch: _Batch) -> None:
        try:
            self._compute_results(batch)
        finally:
            with self._state_changed:
                for slot, _ in batch:
                    slot.is_in_batch = False
                self._state_changed.notify_all()

    def _compute_results(self, batch: _Batch) -> None:
        """Set the result of each slot. A frame that cannot be converted stops only its camera."""
        timer = StageTimer()
        frames = [frame for _, frame in batch]
        indices = [slot.frame_count * self._stride for slot, _ in batch]
        try:
            results = self._segmenter.segment_frames(frames, indices, timer, self._confidence)
        except InputError as error:
            if len(batch) == 1:
                self.stop_camera(batch[0][0], error)
                return
            for item in batch:
                self._compute_results([item])
            return
        with self._state_changed:
            for (slot, _), result in zip(batch, results, strict=True):
                slot.results.append(result)
                slot.frame_count += 1
                for stage, seconds in timer.seconds.items():
                    # Every camera of the batch has waited for the whole opening.
                    slot.timer.seconds[stage] += seconds / (
                        1 if stage == OPEN_STAGE else len(batch)
                    )


def create_thread(function: Callable[..., None], *arguments: object) -> threading.Thread:
    """Return an unstarted daemon thread that calls `function(*arguments)`."""
    return threading.Thread(target=function, args=arguments, name="fcdn-camera", daemon=True)
