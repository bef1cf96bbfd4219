"""Causal temporal smoothing of masks, with motion compensation.

Each pixel has a class and the evidence for it. The network's confidence adds to the evidence where
the network agrees, and subtracts from it elsewhere. The class changes when the evidence reaches 0.
The state follows the optical flow, and its evidence decays where the image has changed, so that
moving objects leave no trail. benchmarks/postprocessing.py measures the constants' effect.
"""

from __future__ import annotations

import cv2
import numpy as np

from fcdn_edge.resizing import resize_frame
from fcdn_edge.types import Size

# Evidence rises from 0 at the first confidence to its maximum at the second, with this exponent.
# From the second confidence on, the network's class is therefore never overridden.
_CONFIDENCE_RANGE = (0.4, 0.75)
_EVIDENCE_EXPONENT = 3
_RESIDUAL_SCALE = 10  # the difference in gray levels that multiplies the evidence by 1/e
_RESIDUAL_WINDOW = (3, 3)
# Noise in the flow makes edges flicker, so it is used only where it reduces the residual this much.
_MIN_FLOW_GAIN = 4
# A frame starts a new shot if its mean residual exceeds this many gray levels, or this fraction of
# its standard deviation, which is the lower limit in a dark scene.
_CUT_RESIDUAL = 12
_CUT_CONTRAST_FRACTION = 0.35
_FLOW_DOWNSCALE = 4
_MIN_FLOW_SIDE = 16  # DIS rejects smaller images.


class TemporalSmoother:
    """Smooths the masks of consecutive frames. It resets itself at a cut or a change of size."""

    def __init__(self) -> None:
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._flow.setFinestScale(0)
        self._flow.setPatchStride(6)
        levels = np.arange(256)
        ramp = np.interp(levels / 255, _CONFIDENCE_RANGE, (0, 1))
        self._evidence_table = np.ceil(255 * ramp**_EVIDENCE_EXPONENT).astype(np.uint8)
        decay = np.exp(-((levels / _RESIDUAL_SCALE) ** 2))
        self._decay_table = np.rint(255 * decay).astype(np.uint8)
        self.reset()

    def reset(self) -> None:
        """Forget all earlier frames, so that the next mask is returned unchanged."""
        self._state: np.ndarray = np.zeros((0, 0, 3), np.uint8)  # gray level, class and evidence
        self._gray: np.ndarray = np.zeros((0, 0), np.uint8)
        self._thumbnail: np.ndarray = np.zeros((0, 0), np.uint8)

    def smooth_mask(
        self, frame: np.ndarray, mask: np.ndarray, confidence: np.ndarray
    ) -> np.ndarray:
        """Return the smoothed mask of the next frame. The arguments are not modified.

        Args:
            frame: The image as uint8 RGB, of any size.
            mask: The network's class indices, as uint8 [H, W].
            confidence: Their probabilities, as float32 [H, W].
        """
        size = Size.from_image(mask)
        gray = cv2.cvtColor(resize_frame(frame, size), cv2.COLOR_RGB2GRAY)
        thumbnail_size = [max(side // _FLOW_DOWNSCALE, _MIN_FLOW_SIDE) for side in size]
        thumbnail = cv2.resize(gray, thumbnail_size, interpolation=cv2.INTER_AREA)
        evidence = cv2.LUT(cv2.convertScaleAbs(confidence, alpha=255), self._evidence_table)
        if self._gray.shape == gray.shape:
            state, residual = self._align_state(gray, thumbnail)
            contrast = cv2.meanStdDev(thumbnail)[1].item()
            if cv2.mean(residual)[0] <= min(_CUT_RESIDUAL, _CUT_CONTRAST_FRACTION * contrast):
                mask, evidence = self._combine_evidence(state, residual, mask, evidence)
        self._state = cv2.merge([gray, mask, evidence])
        self._gray = gray
        self._thumbnail = thumbnail
        return mask

    def _align_state(
        self, gray: np.ndarray, thumbnail: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the previous state moved onto `gray`, and the local difference that remains."""
        size = Size.from_image(gray)
        flow = self._flow.calc(thumbnail, self._thumbnail, None)  # type: ignore[call-overload]
        flow *= np.divide(size, Size.from_image(thumbnail), dtype=np.float32)
        flags = cv2.INTER_NEAREST | cv2.WARP_RELATIVE_MAP
        state = cv2.remap(self._state, cv2.resize(flow, size), None, flags)
        residual = cv2.blur(cv2.absdiff(gray, cv2.extractChannel(state, 0)), _RESIDUAL_WINDOW)
        static_residual = cv2.blur(cv2.absdiff(gray, self._gray), _RESIDUAL_WINDOW)
        is_static = (cv2.subtract(static_residual, residual) < _MIN_FLOW_GAIN).view(np.uint8)
        cv2.copyTo(self._state, is_static, state)
        cv2.copyTo(static_residual, is_static, residual)
        return state, residual

    def _combine_evidence(
        self, state: np.ndarray, residual: np.ndarray, mask: np.ndarray, evidence: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each pixel's class and evidence after the network's `mask` and `evidence`."""
        _, classes, prior_evidence = cv2.split(state)
        decay = cv2.LUT(residual, self._decay_table)
        prior_evidence = cv2.multiply(prior_evidence, decay, scale=1 / 255)
        combined = cv2.absdiff(prior_evidence, evidence)
        cv2.copyTo(cv2.add(prior_evidence, evidence), (classes == mask).view(np.uint8), combined)
        cv2.copyTo(mask, (evidence >= prior_evidence).view(np.uint8), classes)
        return classes, combined
