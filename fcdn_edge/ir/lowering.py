"""Lowering of weights to a floating-point plan."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby

import numpy as np

from fcdn_edge.ir.alignment import align_channels
from fcdn_edge.ir.plan import Plan, Step
from fcdn_edge.model.layers import IMAGE_SPAN, Layer, Span
from fcdn_edge.model.weights import NORM_FIELDS, Weights

STEP_NAME_SEPARATOR = "+"  # joins the layer names of a step that merges several layers
REMAINDER_SUFFIX = ".rest"  # marks a step that accumulates the remaining inputs of a merged layer


def lower_weights(weights: Weights) -> Plan:
    """Return the floating-point plan that computes the same logits as `weights`.

    Input and batch normalization are folded into the steps. The layers of a dense block that
    share their normalization are merged over their common input. Early exits have the threshold 1,
    until `select_exits` sets or removes them.
    """
    architecture = weights.metadata.architecture
    layers = weights.metadata.layers
    activated_spans = [layer.target for layer in layers if layer.norm == "after"]
    steps = [_lower_layer(layer, weights, activated_spans) for layer in layers]
    for index, layer in enumerate(layers[:-1]):
        if layer.kind == "linear":
            steps[index] = replace(steps[index], exit_threshold=1.0)
        elif layer.kind == "squeeze" and architecture.folds_squeeze_norm:
            steps[index : index + 2] = _fold_consumer_affine(*steps[index : index + 2])
    if not architecture.supports_shared_norm:
        return align_channels(tuple(steps))
    blocks = groupby(steps, lambda step: (step.source.level, step.target.level))
    return tuple(step for _, block in blocks for step in _merge_common_input(list(block)))


def _lower_layer(layer: Layer, weights: Weights, activated_spans: list[Span]) -> Step:
    """Return the step of `layer`. `activated_spans` are the outputs that a ReLU follows."""
    metadata = weights.metadata
    out_channels = layer.target.channels
    weight = weights.tensors.get(
        f"{layer.name}.conv.weight", np.ones((out_channels, 1, 1, 1), "f4")
    )
    bias = weights.tensors.get(f"{layer.name}.conv.bias", np.zeros(out_channels, "f4"))
    if layer.kind == "up":
        weight = weight.swapaxes(0, 1)
    step = Step(layer.name, layer.source, layer.target, weight, bias)
    step = replace(step, resample=layer.resample, operator=layer.operator)
    if layer.norm:
        gamma, beta, mean, variance = (
            weights.tensors[f"{layer.name}.norm.{field}"] for field in NORM_FIELDS
        )
        scale = gamma / np.sqrt(variance + np.float32(metadata.epsilon))
        shift = beta - mean * scale
        if layer.norm == "before":
            step = replace(step, scale=scale, shift=shift)
        else:
            step = _fold_output_affine(step, scale, shift)
    if layer.source == IMAGE_SPAN:
        # The shift cannot be folded into the bias, because zero padding is applied after it.
        mean, std = np.array([metadata.mean, metadata.std], np.float32)
        step = replace(step, scale=1 / std, shift=-mean / std)
    elif any(layer.source.overlaps(span) for span in activated_spans):
        # A plan applies ReLU only to a step's input. With an identity affine transform, that is
        # equivalent to applying it to the output of the producer.
        scale, shift = step.get_affine()
        step = replace(step, scale=scale, shift=shift)
    return step


def _fold_output_affine(step: Step, scale: np.ndarray, shift: np.ndarray) -> Step:
    """Return the step that computes `output * scale + shift`, where `step` computes `output`."""
    weight = step.weight * scale[:, None, None, None]
    return replace(step, weight=weight, bias=step.bias * scale + shift)


def _fold_consumer_affine(producer: Step, consumer: Step) -> tuple[Step, Step]:
    """Move the affine transform of `consumer` into `producer`, whose output only it reads."""
    scale, shift = consumer.get_affine()
    plain_consumer = replace(consumer, scale=np.ones_like(scale), shift=np.zeros_like(shift))
    return _fold_output_affine(producer, scale, shift), plain_consumer


def _merge_common_input(steps: list[Step]) -> list[Step]:
    """Merge the convolutions of the input channels that all `steps` read.

    The result is one wide step, followed by accumulating steps for the other input channels. One
    wide convolution reads the stack once and fills a matrix unit, which narrow ones do not.
    `steps` is returned unchanged unless all of them apply the same affine to the common channels.
    """
    first = steps[0]
    common_count = first.source.channels
    affines = [np.stack(step.get_affine())[:, :common_count] for step in steps]
    if len(steps) == 1 or not all(np.array_equal(affines[0], affine) for affine in affines):
        return steps
    merged = replace(
        first,
        name=STEP_NAME_SEPARATOR.join(step.name for step in steps),
        target=Span(first.target.level, first.target.start, steps[-1].target.stop),
        weight=np.concatenate([step.weight[:, :common_count] for step in steps]),
        bias=np.concatenate([step.bias for step in steps]),
    )
    remainders = [
        replace(
            step,
            name=step.name + REMAINDER_SUFFIX,
            source=Span(step.source.level, first.source.stop, step.source.stop),
            weight=step.weight[:, common_count:],
            bias=np.zeros_like(step.bias),
            scale=step.get_affine()[0][common_count:],
            shift=step.get_affine()[1][common_count:],
            accumulate=True,
        )
        for step in steps[1:]
    ]
    return [merged, *remainders]
