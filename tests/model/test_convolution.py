"""The padded convolution's gradients, against those of PyTorch's own convolution."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from fcdn_edge.model.convolution import MIN_INPUT_CHANNELS, convolve_with_padding


@pytest.mark.parametrize("seed", range(16))
def test_output_and_gradients_match_conv2d(seed):
    rng = np.random.default_rng(seed)
    batch_size, output_channels, height, width = rng.integers(1, 8, 4)
    input_channels = MIN_INPUT_CHANNELS + rng.integers(9)
    kernel_size = rng.choice([1, 3, 5])
    x, weight, bias, output_gradient = (
        torch.tensor(rng.normal(size=shape))
        for shape in (
            (batch_size, input_channels, height, width),
            (output_channels, input_channels, kernel_size, kernel_size),
            (output_channels,),
            (batch_size, output_channels, height, width),
        )
    )
    if seed & 1:
        x = x.contiguous(memory_format=torch.channels_last)
    bias = bias.requires_grad_() if seed & 2 else None
    inputs = [x.requires_grad_(bool(seed & 4)), weight.requires_grad_(), bias]
    variables = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]

    actual = convolve_with_padding(*inputs)
    expected = functional.conv2d(*inputs, padding="same")
    assert actual.grad_fn.name() != expected.grad_fn.name()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, variables, output_gradient),
        torch.autograd.grad(expected, variables, output_gradient),
    )
