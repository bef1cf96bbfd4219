"""A conventional FC-DenseNet with pytorch_tiramisu's parameter names, and its stock ONNX export.

The network follows the paper's description and does not use the package's layer list, so the tests
also use it as an independent reference.
"""

import io
import warnings

import torch
from torch import nn
from torch.nn import functional

from fcdn_edge.model.architecture import PUBLISHED_ARCHITECTURES
from fcdn_edge.model.network import load_network
from fcdn_edge.model.tiramisu_import import get_tiramisu_key, reorder_stacks


class NormReluConv(nn.Module):
    """Batch normalization, ReLU and a convolution that preserves the height and width."""

    def __init__(self, in_channels, out_channels, kernel_size):
        super().__init__()
        self.norm = nn.BatchNorm2d(in_channels)
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)

    def forward(self, x):
        """Map `x` [N, in_channels, H, W] to [N, out_channels, H, W]."""
        return self.conv(self.norm(x).relu())


class DenseBlock(nn.Module):
    """`layer_count` layers, each of which appends `growth_rate` channels to its input."""

    def __init__(self, in_channels, growth_rate, layer_count):
        super().__init__()
        self.layers = nn.ModuleList(
            NormReluConv(in_channels + index * growth_rate, growth_rate, 3)
            for index in range(layer_count)
        )

    def forward(self, x):
        """Return `x` concatenated with the new features, and the new features alone."""
        new_features = []
        for layer in self.layers:
            new_features.append(layer(x))
            x = torch.cat([x, new_features[-1]], 1)
        return x, torch.cat(new_features, 1)


class Tiramisu(nn.Module):
    """One of `PUBLISHED_ARCHITECTURES`, with `class_count` output channels."""

    def __init__(self, architecture, class_count=11):
        super().__init__()
        growth_rate = architecture.growth
        self.firstconv = nn.Conv2d(3, architecture.stem, 3, padding=1)
        self.denseBlocksDown = nn.ModuleList()
        self.transDownBlocks = nn.ModuleList()
        self.transUpBlocks = nn.ModuleList()
        self.denseBlocksUp = nn.ModuleList()
        width = architecture.stem
        skip_widths = []
        for layer_count in architecture.blocks:
            self.denseBlocksDown.append(DenseBlock(width, growth_rate, layer_count))
            width += growth_rate * layer_count
            self.transDownBlocks.append(NormReluConv(width, width, 1))
            skip_widths.append(width)
        bottleneck = DenseBlock(width, growth_rate, architecture.bottleneck)
        self.bottleneck = nn.ModuleDict({"bottleneck": bottleneck})
        new_width = growth_rate * architecture.bottleneck
        for layer_count in reversed(architecture.blocks):
            upsample = nn.ConvTranspose2d(new_width, new_width, 3, stride=2)
            self.transUpBlocks.append(nn.ModuleDict({"convTrans": upsample}))
            width = new_width + skip_widths.pop()
            self.denseBlocksUp.append(DenseBlock(width, growth_rate, layer_count))
            new_width = growth_rate * layer_count
            width += new_width
        self.finalConv = nn.Conv2d(width, class_count, 1)

    def forward(self, x):
        """Return the logits [N, class_count, H, W] of the normalized images `x` [N, 3, H, W]."""
        x = self.firstconv(x)
        skips = []
        for block, transition in zip(self.denseBlocksDown, self.transDownBlocks, strict=True):
            skip, _ = block(x)
            skips.append(skip)
            x = functional.max_pool2d(transition(skip), 2)
        _, new_features = self.bottleneck["bottleneck"](x)
        for transition, block in zip(self.transUpBlocks, self.denseBlocksUp, strict=True):
            skip = skips.pop()
            upsampled = transition["convTrans"](new_features)
            cropped = upsampled[:, :, : int(skip.shape[2]), : int(skip.shape[3])]
            x, new_features = block(torch.cat([cropped, skip], 1))
        return self.finalConv(x)


class NormalizedNetwork(nn.Module):
    """`network`, preceded by normalization with `mean` and `std`."""

    def __init__(self, network, mean, std):
        super().__init__()
        self.network = network
        self.mean = nn.Buffer(torch.tensor(mean)[:, None, None])
        self.std = nn.Buffer(torch.tensor(std)[:, None, None])

    def forward(self, image):
        """Return the logits of the uint8 RGB `image` [N, H, W, 3]."""
        return self.network((image.permute(0, 3, 1, 2).float() - self.mean) / self.std)


class MaskPredictor(NormalizedNetwork):
    """A `NormalizedNetwork`, followed by an argmax."""

    def forward(self, image):
        """Return the uint8 class ids [N, H, W] of the uint8 RGB `image` [N, H, W, 3]."""
        return super().forward(image).argmax(1).byte()


def build_stock_network(weights):
    """Return a `MaskPredictor` for `weights`, in evaluation mode.

    A published architecture uses `Tiramisu`. Other architectures have no conventional
    implementation, so they use the package's `Network`.
    """
    metadata = weights.metadata
    if metadata.architecture in PUBLISHED_ARCHITECTURES.values():
        tensors = dict(weights.tensors)
        reorder_stacks(metadata.layers, tensors, to_tiramisu=True)
        network = Tiramisu(metadata.architecture, len(metadata.classes))
        network.load_state_dict(
            {get_tiramisu_key(name): torch.tensor(array) for name, array in tensors.items()}
        )
    else:
        network = load_network(weights)
    return MaskPredictor(network, metadata.mean, metadata.std).eval()


def export_stock_onnx(weights, size):
    """Return the bytes that `torch.onnx.export` writes for `weights`, for one frame of `size`."""
    return export_onnx(build_stock_network(weights), size, "mask")


def export_onnx(network, size, output_name):
    """Return the bytes that `torch.onnx.export` writes for `network`, for one frame of `size`."""
    buffer = io.BytesIO()
    image = torch.zeros(1, size.height, size.width, 3, dtype=torch.uint8)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            (image,),
            buffer,
            input_names=["image"],
            output_names=[output_name],
            opset_version=17,
            dynamo=False,
        )
    return buffer.getvalue()
