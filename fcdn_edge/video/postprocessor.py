"""Applies temporal smoothing and a region of interest to the results of one source."""

from __future__ import annotations

import logging

import numpy as np

from fcdn_edge.postprocessing.region import Region
from fcdn_edge.postprocessing.smoothing import TemporalSmoother
from fcdn_edge.video.results import Result

log = logging.getLogger(__name__)

_MAX_GAP_SECONDS = 0.25  # Smoothing restarts if two frames are further apart.


class Postprocessor:
    """Transforms the results of one source, which it must receive in order.

    Args:
        smooth: Whether to smooth the masks. The results must then have a confidence.
        keep_confidence: Whether a smoothed result still has a confidence.
        region: The region outside which masks become `IGNORE_INDEX`, or None for the whole frame.
    """

    def __init__(
        self, smooth: bool = False, keep_confidence: bool = False, region: Region | None = None
    ) -> None:
        self._smoother = TemporalSmoother() if smooth else None
        self._keep_confidence = keep_confidence
        self._region = region
        self._previous_recording: tuple[bool, str | None] | None = None
        self._previous_time = 0.0
        self._has_reported_download = False

    def process_result(self, result: Result) -> Result:
        """Return the transformed result, or `result` itself if there is nothing to apply."""
        processed = result
        if self._smoother:
            processed = self._smooth_result(self._smoother, processed)
        if self._region:
            processed = processed.with_mask(self._region.apply_to_mask(processed.mask))
        if type(processed) is not type(result) and not self._has_reported_download:
            self._has_reported_download = True
            log.warning(
                "downloading each frame from the GPU and drawing on the CPU, because %s runs there",
                "smoothing" if self._smoother else "the region of interest",
            )
        return processed

    def _smooth_result(self, smoother: TemporalSmoother, result: Result) -> Result:
        frame = result.source_frame
        # Consecutive still images are one recording, although each has its own file.
        is_still = frame.name is not None
        recording = (is_still, None if is_still else frame.source_name)
        if recording != self._previous_recording or (
            result.time - self._previous_time > _MAX_GAP_SECONDS
        ):
            smoother.reset()
        self._previous_recording = recording
        self._previous_time = result.time
        raw_mask = result.network_outputs["mask"]
        confidence = result.network_outputs["confidence"]
        image = frame.resize_to_rgb(result.input_size)
        outputs = {"mask": smoother.smooth_mask(image, raw_mask, confidence)}
        if self._keep_confidence:
            # The probability of a class that the network did not select is at most this.
            upper_bound = np.minimum(confidence, 1 - confidence)
            outputs["confidence"] = np.where(outputs["mask"] == raw_mask, confidence, upper_bound)
        return result.with_network_outputs(outputs)
