"""Collect the activation statistics of a floating-point plan, in constant memory."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from fcdn_edge.backends.onnx_runtime import open_session
from fcdn_edge.calib.calibration import Calibration, StepStatistics, get_covariance_size
from fcdn_edge.calib.ranges import RangeMethod, calculate_range
from fcdn_edge.errors import InputError
from fcdn_edge.ir.plan import Plan, Step, count_level_channels
from fcdn_edge.model.layers import IMAGE_LEVEL
from fcdn_edge.onnx_model.builder import build_onnx_graph
from fcdn_edge.types import Size
from fcdn_edge.utils.progress import create_progress_bar

MAX_CROP_SIZE = Size(640, 480)  # a frame with a larger area is cropped to this, at a random offset
SAMPLES_PER_CHANNEL = 12_288  # over all frames
PATCHES_PER_FRAME = 192
TAP_COUNT = 9  # of a 3x3 kernel
MIN_CONTRAST = 3.0  # the standard deviation, in gray levels, below which a frame is blank

# RGB matrices that multiply the saturation by 1.6, each with a different order of channels.
_GRAYSCALE_MATRIX = np.tile([0.299, 0.587, 0.114], (3, 1))
_SATURATION_MATRIX = _GRAYSCALE_MATRIX + 1.6 * (np.eye(3) - _GRAYSCALE_MATRIX)
_COLOR_MATRICES = [_SATURATION_MATRIX[order] for order in ([2, 1, 0], [1, 2, 0], [0, 1, 2])]


class _Observer:
    """Accumulates the input and output statistics of one step."""

    def __init__(self, step: Step, max_frame_count: int, rng: np.random.Generator) -> None:
        self.step = step
        # The minimum and the maximum of each output channel.
        self.extremes = np.full((2, step.target.channels), np.inf, np.float32) * [[1], [-1]]
        self._rng = rng
        self._samples_per_frame = max(1, SAMPLES_PER_CHANNEL // max_frame_count)
        capacity = self._samples_per_frame * max_frame_count
        self._samples = np.empty((step.target.channels, capacity), np.float32)
        self._sample_count = 0
        self._frame_count = 0
        self._mean_sum = np.zeros(step.source.channels)
        variable_count = get_covariance_size(step)
        self._covariance_sum = np.zeros((variable_count, variable_count))

    def observe_output(self, output: np.ndarray) -> None:
        """Update the extremes with `output` [channels, H, W], and sample some of its pixels."""
        values = output.reshape(len(output), -1)
        np.minimum(self.extremes[0], values.min(1), out=self.extremes[0])
        np.maximum(self.extremes[1], values.max(1), out=self.extremes[1])
        pixel_count = values.shape[1]
        new_count = min(self._samples_per_frame, pixel_count)
        indices = np.sort(self._rng.integers(pixel_count, size=new_count))
        self._samples[:, self._sample_count : self._sample_count + new_count] = values[:, indices]
        self._sample_count += new_count

    def observe_input(self, patches: np.ndarray) -> None:
        """Update the mean and covariance with `patches` [channels, n, taps], before activation."""
        scale, shift = self.step.get_affine()
        activations = patches * scale[:, None, None]
        activations += shift[:, None, None]
        if self.step.has_relu:
            np.maximum(activations, 0, out=activations)
        mean = activations.mean((1, 2))
        activations -= mean[:, None, None]
        if self.step.kernel_size > 1:
            variables = activations.reshape(-1, patches.shape[2]).T
        else:
            variables = activations.reshape(len(self._covariance_sum), -1)
        self._covariance_sum += variables @ variables.T / variables.shape[1]
        self._mean_sum += mean
        self._frame_count += 1

    def compute_statistics(self, method: RangeMethod) -> StepStatistics:
        """Return the step's statistics, with the output range that `method` calculates."""
        output_range = calculate_range(
            method, self.extremes, self._samples[:, : self._sample_count]
        )
        mean = self._mean_sum / self._frame_count
        if self.step.resample == "up" or self.step.operator == "linear":
            # The taps of a transposed convolution write different outputs, so their rounding
            # errors cannot cancel. A linear step has one sample per frame, which is too few.
            covariance = np.eye(len(self._covariance_sum))
        else:
            covariance = self._covariance_sum / self._frame_count
        arrays = (output_range, mean, covariance)
        return StepStatistics(*(array.astype(np.float32) for array in arrays))


class PlanObserver:
    """Runs frames through a floating-point plan, and collects the statistics of every step.

    Args:
        plan: The floating-point plan, which the constructor runs on ONNX Runtime.
        frames: uint8 RGB [H, W, 3] frames, each at its input size.
        max_frame_count: An upper bound on the number of `frames`.
        threads: The number of CPU threads, or None for all usable cores.
        augment_colors: Saturate every second frame, and permute its channels. A few dozen frames
            contain too few saturated objects, such as signs, and a range that clips them reduces
            the IoU of their entire class.
        patch_count: The number of neighborhoods per frame that the covariances are estimated from.
        keep_blank: Observe blank frames instead of skipping them, as a blocked-lens class needs.

    Raises:
        InputError: At least half of the frames are blank (all, with `keep_blank`), or an activation
            overflows.
    """

    def __init__(
        self,
        plan: Plan,
        frames: Iterable[np.ndarray],
        max_frame_count: int,
        threads: int | None = None,
        augment_colors: bool = True,
        patch_count: int = PATCHES_PER_FRAME,
        keep_blank: bool = False,
    ) -> None:
        @lru_cache(maxsize=1)  # a session that outputs every step uses much memory
        def get_session(size: Size) -> Any:
            graph = build_onnx_graph(plan, size, output_all_steps=True)
            return open_session(graph.SerializeToString(), threads)

        self._plan = plan
        self._patch_count = patch_count
        self._rng = np.random.default_rng(0)
        self._observers = [_Observer(step, max_frame_count, self._rng) for step in plan]
        frame_count = 0
        observed_count = 0
        blank_count = 0
        for frame in create_progress_bar("Calibrating", frames, total=max_frame_count):
            frame_count += 1
            if is_blank(frame):
                blank_count += 1
                if not keep_blank:
                    continue
            image = self._crop_frame(frame)
            if augment_colors and observed_count % 2:
                matrix_index = observed_count // 2 % len(_COLOR_MATRICES)
                image = cv2.transform(image, _COLOR_MATRICES[matrix_index])
            # No variable holds the session or its outputs, so both are freed as early as possible.
            self._observe_frame(
                image, get_session(Size.from_image(image)).run(None, {"image": image[None]})
            )
            observed_count += 1
        if observed_count <= blank_count:
            raise InputError(
                f"{blank_count} of {frame_count} calibration frames are blank or "
                f"nearly one color, and {'not all' if keep_blank else 'fewer than half'} may be",
                remedy="calibrate on footage of the scenes that the camera will see",
            )

    def compute_calibration(self, method: RangeMethod) -> Calibration:
        """Return the statistics of each step by name, with the ranges that `method` calculates."""
        return {
            observer.step.name: observer.compute_statistics(method) for observer in self._observers
        }

    def _crop_frame(self, frame: np.ndarray) -> np.ndarray:
        size = Size.from_image(frame)
        is_small = np.prod(size) <= np.prod(MAX_CROP_SIZE)
        crop_size = size if is_small else Size(*map(min, size, MAX_CROP_SIZE))
        left, top = self._rng.integers(np.subtract(size, crop_size) + 1)
        crop = frame[top : top + crop_size.height, left : left + crop_size.width]
        return np.ascontiguousarray(crop)

    # OpenBLAS's threads would spin on the cores that ONNX Runtime needs for the next frame.
    @threadpool_limits.wrap(1, "blas")
    def _observe_frame(self, image: np.ndarray, step_outputs: list[np.ndarray]) -> None:
        """Update every observer with `image` [H, W, 3] and each step's output [1, C, H, W]."""
        centers = self._rng.random((2, self._patch_count, 1))
        patches_by_level = {
            level: np.empty((channel_count, self._patch_count, TAP_COUNT), np.float32)
            for level, channel_count in count_level_channels(self._plan).items()
        }
        image_patches = _extract_patches(
            image.transpose(2, 0, 1), centers, self._plan[0].kernel_size
        )
        patches_by_level[IMAGE_LEVEL] = image_patches.astype(np.float32)
        for observer, (output,) in zip(self._observers, step_outputs, strict=True):
            source = observer.step.source
            target = observer.step.target
            observer.observe_input(patches_by_level[source.level][source.slice])
            observer.observe_output(output)
            if not np.isfinite(observer.extremes).all():
                raise InputError(
                    f"the activations of {observer.step.name} overflow, even in FP32",
                    remedy="use weights from a training run that did not diverge",
                )
            patches_by_level[target.level][target.slice] = _extract_patches(output, centers)


def _extract_patches(features: np.ndarray, centers: np.ndarray, side: int = 3) -> np.ndarray:
    """Return the neighborhoods [C, n, side * side] of `features` [C, H, W], clamped at its borders.

    `centers` [2, n, 1] holds the row and the column of each patch, as fractions of H and W.
    """
    channel_count, height, width = features.shape
    row_offsets, column_offsets = np.subtract(np.divmod(np.arange(side**2), side), side // 2)
    rows = ((centers[0] * height).astype(int) + row_offsets).clip(0, height - 1)
    columns = ((centers[1] * width).astype(int) + column_offsets).clip(0, width - 1)
    return features.reshape(channel_count, -1).take(rows * width + columns, axis=1)


def is_blank(frame: np.ndarray) -> bool:
    """Return whether 90% of `frame`, uint8 RGB [H, W, 3], is nearly one color.

    The other 10% is ignored, so that a dashcam's caption does not count as content.
    """
    pixels = frame[::4, ::4].reshape(-1, 3)
    low, high = np.percentile(pixels, [5, 95], axis=0)
    # These percentiles of a normal distribution are 3.3 standard deviations apart.
    return bool((high - low).max() < 3.3 * MIN_CONTRAST)
