"""The model for a default ONNX Runtime session on a CPU."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fcdn_edge.ir.plan import Step
from fcdn_edge.model.layers import LOGITS_LEVEL
from fcdn_edge.onnx_model.serialization import Model

# The limit of a weight scale's increase, in float32 ULPs. It moves a feature by at most 1/32.
MAX_SCALE_INCREMENTS = 1024


def convert_model(model: Model) -> Model:
    """Return `model` with an integer graph, and with a plan that this graph computes exactly."""
    return replace(model, plan=tuple(map(remove_rounding_ties, model.plan))).with_integer_graph()


def remove_rounding_ties(step: Step) -> Step:
    """Return `step` with each weight scale increased until no `sum * scale` is a tie in float32.

    A plan rounds the exact product to an integer, but QLinearConv rounds it to float32 first. The
    results can differ only if that gives a half-integer. A channel keeps its ties if
    MAX_SCALE_INCREMENTS does not remove them.
    """
    if step.weight_scale is None or step.target.level == LOGITS_LEVEL:
        return step
    scale = step.weight_scale.copy()
    max_result = 256 if step.accumulate else 128
    ties = np.arange(max_result) + 0.5  # the negative ones are symmetric
    max_sums = abs(step.bias) + 255 * abs(step.weight).sum((1, 2, 3), np.int64)
    channels = np.arange(len(scale))
    for _ in range(MAX_SCALE_INCREMENTS):
        candidates = scale[channels, None]
        sums = np.rint(ties / candidates).clip(max=max_sums[channels, None])
        channels = channels[(sums.astype(np.float32) * candidates == ties).any(1)]
        if not channels.size:
            break
        scale[channels] = np.nextafter(scale[channels], np.float32(np.inf))
    return replace(step, weight_scale=scale)
