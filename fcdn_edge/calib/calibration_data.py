"""Select the frames for calibration, and hold out other frames for the accuracy gate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fcdn_edge.calib.accuracy_gate import SampleReader, read_resized_sample
from fcdn_edge.calib.observers import is_blank
from fcdn_edge.data.dataset import Dataset
from fcdn_edge.errors import InputError
from fcdn_edge.onnx_model.serialization import ModelMetadata
from fcdn_edge.resizing import resize_frame
from fcdn_edge.synthetic.scene import StreetScene
from fcdn_edge.types import CAMVID_SIZE, Size
from fcdn_edge.utils.files import PathLike
from fcdn_edge.utils.sequences import sample_evenly
from fcdn_edge.video.file_source import FileSource

MAX_HELD_OUT_FRAMES = 24
SYNTHETIC_SECONDS = 9  # of the synthetic drive, which lasts for about 10


def sample_training_frames(
    dataset: Dataset, metadata: ModelMetadata, max_count: int
) -> tuple[Iterator[np.ndarray], int]:
    """Return an iterator over up to `max_count` evenly spaced training frames, and their count.

    Each frame is uint8 RGB [H, W, 3], at the input size that `metadata` selects for it.
    """
    samples = sample_evenly(dataset.get_split("train"), max_count)
    frames = (read_resized_sample(dataset, sample, metadata)[0] for sample in samples)
    return frames, len(samples)


def render_synthetic_frames(size: Size, frame_count: int) -> Iterator[np.ndarray]:
    """Yield `frame_count` evenly spaced frames of a synthetic street, as uint8 RGB [H, W, 3]."""
    scene = StreetScene(seed=0)
    for index in range(frame_count):
        frame, _ = scene.render(SYNTHETIC_SECONDS * index / frame_count, CAMVID_SIZE)
        yield resize_frame(frame, size)


def create_sample_readers(frames: Iterable[np.ndarray]) -> list[SampleReader]:
    """Return a reader for each of the unlabeled `frames`, for `AccuracyGate`."""

    def create_reader(frame: np.ndarray) -> SampleReader:
        return lambda: (frame, None)

    return [create_reader(frame) for frame in frames]


class CalibrationFrames:
    """Evenly spaced frames of unlabeled videos and images, which can be iterated once.

    Each frame is uint8 RGB [H, W, 3].

    Args:
        paths: Videos, images, or directories of them.
        metadata: Selects the input size of each frame.
        max_count: The maximum number of calibration frames.
        hold_out: Exclude up to `MAX_HELD_OUT_FRAMES` other frames from the iteration, for
            `get_sample_readers`. If the files are short, about a third is held out.

    Attributes:
        source: The files that are read.
        name: The base names of `paths`, for messages.
        frame_count: The number of calibration frames.

    Raises:
        InputError: A file cannot be read, or there are too few frames.
    """

    def __init__(
        self, paths: Sequence[PathLike], metadata: ModelMetadata, max_count: int, hold_out: bool
    ) -> None:
        self.source = FileSource([Path(path) for path in paths])
        if self.source.problems:
            raise InputError(self.source.problems[0])
        self.name = ", ".join(Path(path).resolve().name for path in paths)
        max_held_out_count = MAX_HELD_OUT_FRAMES if hold_out else 0
        total_count = min(self.source.count_frames(), max_count + max_held_out_count)
        min_total_count = 2 if hold_out else 1
        if total_count < min_total_count:
            raise InputError(
                f"--calib {self.name} has too few frames: it needs at least {min_total_count}, "
                f"got {total_count}",
                remedy="give a longer video or more images",
            )
        held_out_count = max(total_count - max_count, (total_count + 1) // 3)
        held_out_count = min(held_out_count, max_held_out_count)
        self.frame_count = total_count - held_out_count
        self._held_out_indices = set(sample_evenly(range(total_count), held_out_count))
        self._held_out_frames: list[np.ndarray] = []
        self._frames = self._read_frames(metadata, total_count)

    def __iter__(self) -> Iterator[np.ndarray]:
        return self._frames

    def get_sample_readers(self) -> list[SampleReader]:
        """Return a reader for each held-out frame that is not blank. This exhausts the iterator.

        Raises:
            InputError: Every held-out frame is blank.
        """
        for _ in self._frames:  # read the remaining frames, if no calibration has consumed them
            pass
        if not self._held_out_frames:
            raise InputError(
                f"every frame of {self.name} that is held out for the accuracy gate is blank",
                remedy="give --calib footage of the scenes that the camera will see",
            )
        return create_sample_readers(self._held_out_frames)

    def _read_frames(self, metadata: ModelMetadata, total_count: int) -> Iterator[np.ndarray]:
        for index, decoded in enumerate(self.source.sample_frames(total_count)):
            input_size = metadata.select_input_size(*decoded.get_geometry())
            frame = decoded.pixels.resize_to_rgb(input_size)
            if index not in self._held_out_indices:
                yield frame
            elif not is_blank(frame):
                self._held_out_frames.append(frame)
