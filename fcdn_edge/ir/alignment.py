"""Padding of a plan's channels to the multiples of 4 that the fused kernels require."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fcdn_edge.ir.plan import Plan, Step
from fcdn_edge.model.layers import IMAGE_SPAN, LOGITS_LEVEL, Span


def align_channels(plan: Plan) -> Plan:
    """Return an equivalent of `plan` whose feature spans start and stop at multiples of 4.

    A step pads its output with copies of its last channel, and consumers give those a weight of 0.
    No step of `plan` can accumulate.
    """
    if not any(step.target.channels % 4 for step in plan if step.target.level != LOGITS_LEVEL):
        return plan
    layout = _Layout()
    for step in plan:
        layout.add_target(step)
    return tuple(_pad_step(step, layout) for step in plan)


class _Layout:
    """The original index of each channel of the padded plan."""

    def __init__(self) -> None:
        self._channels = {IMAGE_SPAN: np.arange(IMAGE_SPAN.channels)}

    def add_target(self, step: Step) -> None:
        count = step.target.channels
        if step.is_pooling:
            indices = self.get_indices(step.source)
        else:
            padding = 0 if step.target.level == LOGITS_LEVEL else -count % 4
            indices = np.arange(count + padding).clip(max=count - 1)
        self._channels[step.target] = step.target.start + indices

    def get_indices(self, span: Span) -> np.ndarray:
        """Return, for each channel of the padded `span`, its index in `span`."""
        parts = [self._channels[target] for target in sorted(self._channels) if span.covers(target)]
        return np.concatenate(parts) - span.start

    def get_padded_span(self, span: Span) -> Span:
        start = sum(
            len(channels)
            for target, channels in self._channels.items()
            if target.level == span.level and target.stop <= span.start
        )
        return Span(span.level, start, start + len(self.get_indices(span)))


def _pad_step(step: Step, layout: _Layout) -> Step:
    inputs = layout.get_indices(step.source)
    outputs = layout.get_indices(step.target)
    weight = step.weight[outputs]
    if not step.is_pooling:
        is_original = np.diff(inputs, prepend=-1) > 0
        weight = weight[:, inputs] * is_original[:, None, None]
    scale, shift = (None if array is None else array[inputs] for array in (step.scale, step.shift))
    return replace(
        step,
        source=layout.get_padded_span(step.source),
        target=layout.get_padded_span(step.target),
        weight=weight,
        bias=step.bias[outputs],
        scale=scale,
        shift=shift,
    )
