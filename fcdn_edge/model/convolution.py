"""A size-preserving convolution with a faster kernel gradient on CPUs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# With fewer input channels, unfolding the output's gradient costs as much as the product saves.
MIN_INPUT_CHANNELS = 48


def convolve_with_padding(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return the convolution of `x` [N, C, H, W], padded with zeros to preserve H and W.

    Args:
        x: The input.
        weight: The kernel [out_channels, C, k, k], where k is odd.
        bias: The bias [out_channels], if any.
    """
    is_training = weight.requires_grad and torch.is_grad_enabled()
    is_cpu_fp32 = x.is_cpu and not torch.is_autocast_enabled("cpu")
    if is_training and is_cpu_fp32 and x.shape[1] >= MIN_INPUT_CHANNELS:
        return _MatrixGradientConvolution.apply(x, weight, bias)
    return functional.conv2d(x, weight, bias, padding=weight.shape[-1] // 2)


class _MatrixGradientConvolution(torch.autograd.Function):
    """Computes the kernel's gradient as matrix products.

    On AVX2, oneDNN's gradient for channels-last tensors takes about twice as long.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return functional.conv2d(x, weight, bias, padding=weight.shape[-1] // 2)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        gradient = output_gradients[0].contiguous(memory_format=torch.channels_last)
        needs_input_gradient, _, needs_bias_gradient = ctx.needs_input_grad
        kernel_size = weight.shape[-1]
        input_gradient = None
        if needs_input_gradient:
            input_gradient = functional.conv_transpose2d(gradient, weight, padding=kernel_size // 2)
        bias_gradient = gradient.sum((0, 2, 3)) if needs_bias_gradient else None
        return input_gradient, _compute_kernel_gradient(x, gradient, kernel_size), bias_gradient


def _compute_kernel_gradient(x: Tensor, output_gradient: Tensor, kernel_size: int) -> Tensor:
    """Return the gradient [out_channels, C, k, k] of the kernel that convolved `x` [N, C, H, W].

    The output's gradient is unfolded, because a dense layer has fewer outputs than inputs. One
    image at a time, the unfolded matrix stays in the cache.
    """
    channel_count = x.shape[1]
    padded = functional.pad(output_gradient, (kernel_size // 2,) * 4).permute(0, 2, 3, 1)
    patches = padded.unfold(1, kernel_size, 1).unfold(2, kernel_size, 1).movedim(3, 5)
    gradient = x.new_zeros(patches.shape[3:].numel(), channel_count)
    for image_patches, pixels in zip(patches, x.permute(0, 2, 3, 1), strict=True):
        gradient.addmm_(image_patches.flatten(2).flatten(0, 1).T, pixels.flatten(0, 1))
    gradient = gradient.view(kernel_size, kernel_size, -1, channel_count)
    return gradient.flip(0, 1).permute(2, 3, 0, 1).contiguous()
