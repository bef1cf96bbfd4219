"""The layers of an architecture, against the channel counts in the papers."""

from fcdn_edge.model.architecture import ARCHITECTURES, Architecture


def get_layer_shapes(architecture):
    """Return `(in_channels, out_channels, kernel_size)` by layer name."""
    return {
        layer.name: (layer.source.channels, layer.target.channels, layer.kernel_size)
        for layer in architecture.build_layers(11)
    }


def test_densenet_bc_has_channel_counts_of_densenet_121():
    """In Huang et al., 2017, table 1, the blocks end at 256, 512, 1024 and 1024 channels."""
    architecture = Architecture(32, (6, 12, 24), 16, stem=64, squeeze=4, compression=0.5)
    shapes = get_layer_shapes(architecture)
    transitions = [shapes[f"down{level}"][:2] for level in range(3)]
    assert transitions == [(256, 128), (512, 256), (1024, 512)]
    assert shapes["bottleneck_15_squeeze"] == (1024 - 32, 128, 1)
    assert shapes["bottleneck_15"] == (128, 32, 3)


def test_classic_upsampling_has_three_plain_convolutions_per_level():
    shapes = get_layer_shapes(ARCHITECTURES["fcdn-classic"])
    deepest_decoder = [shapes[f"decoder4_{index}"][:2] for index in range(3)]
    assert deepest_decoder == [(656 + 240, 512), (512, 512), (512, 512)]
    assert [shapes[f"decoder{level}_2"][1] for level in (3, 2, 1, 0)] == [256, 128, 128, 64]
    assert shapes["head"] == (64, 11, 1)
