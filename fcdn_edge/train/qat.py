"""Quantization-aware training (QAT).

The forward pass simulates the quantized plan that an export would build from the current weights.
A straight-through estimator passes gradients through the rounding to the convolutions. The ranges
and the normalization stay fixed, so the export computes the same quantization parameters.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fcdn_edge.calib.calibration import Calibration
from fcdn_edge.calib.quantization import QuantizationParams, calculate_qparams, quantize_plan
from fcdn_edge.ir.lowering import REMAINDER_SUFFIX, STEP_NAME_SEPARATOR, lower_weights
from fcdn_edge.ir.plan import MAX_ACTIVATION, Step
from fcdn_edge.model.layers import IMAGE_LEVEL, LOGITS_LEVEL, Span
from fcdn_edge.model.network import FeatureStore, Network, apply_convolution
from fcdn_edge.model.weights import Weights, WeightsMetadata


class FakeQuantizedNetwork(Network):
    """A network that simulates INT8 inference in FP32. Only its convolutions are trainable.

    Args:
        metadata: The architecture, the classes and the input normalization.
        calibration: The fixed statistics of each step of the plan.
    """

    def __init__(self, metadata: WeightsMetadata, calibration: Calibration) -> None:
        super().__init__(metadata.architecture, len(metadata.classes), metadata.epsilon)
        self.metadata = metadata
        self.calibration = calibration
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(".norm." not in name)

    @torch.compiler.disable
    def forward(self, image: Tensor) -> Tensor:
        """Return the logits [N, classes, H, W] for the normalized `image` [N, 3, H, W]."""
        arrays = {name: tensor.cpu().numpy() for name, tensor in self.export_state_dict().items()}
        plan = lower_weights(Weights(self.metadata, arrays))
        steps = quantize_plan(plan, self.calibration)
        step_qparams = calculate_qparams(plan, self.calibration)

        # The plan's input is 8-bit pixel values, so undo the normalization.
        mean = _to_channel_tensor(self.metadata.mean, image.device)
        std = _to_channel_tensor(self.metadata.std, image.device)
        features = FeatureStore()
        features.add(Span(IMAGE_LEVEL, 0, 3), (image * std + mean).round())
        with torch.autocast(image.device.type, enabled=False):
            for step, qparams in zip(steps, step_qparams, strict=True):
                output = self._convolve_step(step, qparams, features)
                if step.target.level == LOGITS_LEVEL:
                    break
                _store_quantized_output(step, output, features)
        return output

    def _convolve_step(
        self, step: Step, qparams: QuantizationParams, features: FeatureStore
    ) -> Tensor:
        """Return the output of `step`'s activation and convolution, before requantization."""
        x = features.concatenate(step.source)
        scale, shift = (_to_channel_tensor(array, x.device) for array in step.get_affine())
        x = x * scale + shift
        if step.has_relu:
            x = _fake_quantize(x, 0, MAX_ACTIVATION)

        weight_proxy, bias_proxy = self._create_gradient_proxies(step, qparams)
        weight_scale = np.asarray(step.weight_scale)
        dequantized_weight = step.weight * weight_scale[:, None, None, None]
        weight = weight_proxy + _to_tensor(dequantized_weight, x.device)
        if step.resample == "up":
            x = apply_convolution(x, weight.transpose(0, 1), "up")
            x = features.crop_to_level(step.target.level, x)
        else:
            x = apply_convolution(x, weight, step.resample)
        bias = bias_proxy + _to_tensor(step.bias * weight_scale, x.device)
        return x + bias[:, None, None]

    def _create_gradient_proxies(
        self, step: Step, qparams: QuantizationParams
    ) -> tuple[Tensor, Tensor]:
        """Return zero tensors with the shapes and the gradients of `step`'s weight and bias.

        Adding them to the step's constants connects the step to the parameters it derives from.
        """
        layers_by_name = {layer.name: layer for layer in self.layers}
        layer_names = step.name.removesuffix(REMAINDER_SUFFIX).split(STEP_NAME_SEPARATOR)
        first_layer = layers_by_name[layer_names[0]]
        channel_offset = first_layer.source.start
        channels = slice(step.source.start - channel_offset, step.source.stop - channel_offset)
        kernels: list[Tensor] = [self.get_parameter(f"{name}.conv.weight") for name in layer_names]
        if step.resample == "up":
            kernels = [kernel.transpose(0, 1) for kernel in kernels]
        weight = torch.cat([kernel[:, channels] for kernel in kernels])
        bias = torch.cat([self.get_parameter(f"{name}.conv.bias") for name in layer_names])

        if first_layer.norm == "after":  # Lowering folds this normalization into the step.
            norm: Any = self.get_conv_layer(first_layer).norm
            gain = norm.weight / (norm.running_var + norm.eps).sqrt()
            weight = weight * gain[:, None, None, None]
            bias = bias * gain

        # Convert to the quantized units of the step's input and output.
        input_offset = weight.new_tensor(qparams.input_offset)
        bias = bias * (not step.accumulate) + weight.sum((2, 3)) @ input_offset
        scale_ratio = weight.new_tensor(np.outer(1 / qparams.output_scale, qparams.input_scale))
        weight = weight * scale_ratio[..., None, None]
        bias = bias / bias.new_tensor(qparams.output_scale)
        return weight - weight.detach(), bias - bias.detach()


def _store_quantized_output(step: Step, output: Tensor, features: FeatureStore) -> None:
    """Accumulate, pool and round `output` to INT8, and add one tensor per layer to `features`."""
    if step.accumulate:
        output = output + features.concatenate(step.target)
    if step.resample == "pool":
        output = functional.max_pool2d(output, 2)
    output = _fake_quantize(output, -128, 127)
    layer_count = 1 + step.name.count(STEP_NAME_SEPARATOR)
    channels_per_layer = output.shape[1] // layer_count
    for index, layer_output in enumerate(output.split(channels_per_layer, 1)):
        start = step.target.start + index * channels_per_layer
        features.add(Span(step.target.level, start, start + channels_per_layer), layer_output)


def _fake_quantize(x: Tensor, minimum: int, maximum: int) -> Tensor:
    """Return `x` clamped and rounded, with the gradient of the clamp alone."""
    x = x.clamp(minimum, maximum)
    return x + (x.round() - x).detach()


def _to_tensor(values: object, device: torch.device) -> Tensor:
    return torch.tensor(np.asarray(values), dtype=torch.float32, device=device)


def _to_channel_tensor(values: object, device: torch.device) -> Tensor:
    """Return the per-channel `values` as [C, 1, 1], which broadcasts over [N, C, H, W]."""
    return _to_tensor(values, device)[:, None, None]
