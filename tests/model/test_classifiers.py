"""The classifier architectures, against the papers' figures and a conventional DenseNet."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from fcdn_edge.errors import InputError
from fcdn_edge.model.classifiers import CLASSIFIERS, DenseNet, MultiScaleDenseNet
from fcdn_edge.model.network import load_network
from fcdn_edge.model.weights import get_tensor_shapes, read_weights
from tests.helpers import generate_random_classifier


def count_parameters(name, class_count):
    shapes = get_tensor_shapes(CLASSIFIERS[name].build_layers(class_count))
    return sum(math.prod(shape) for key, shape in shapes.items() if "running" not in key)


@pytest.mark.parametrize(
    "name, expected_millions",
    [("densenet40", 1.0), ("densenet100", 7.0), ("densenet-bc100", 0.8), ("densenet-bc190", 25.6)],
)
def test_cifar_parameter_counts_match_table_2_of_the_paper(name, expected_millions):
    assert round(count_parameters(name, 10) / 1e6, 1) == expected_millions


@pytest.mark.parametrize(
    "depth, expected_count",
    [(121, 7_978_856), (161, 28_681_000), (169, 14_149_480), (201, 20_013_928), (264, 33_337_704)],
)
def test_imagenet_parameter_counts_match_the_published_networks(depth, expected_count):
    """The counts are torchvision's. It has no DenseNet-264, which the paper plots at 33 million."""
    assert count_parameters(f"densenet{depth}", 1000) == expected_count


def run_conventional_densenet(weights, x):
    """Return a DenseNet's logits in the paper's order, which pools after a convolution."""
    architecture = weights.metadata.architecture
    tensors = {name: torch.tensor(array) for name, array in weights.tensors.items()}

    def activate(name, x):
        fields = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(tensors[f"{name}.norm.{key}"] for key in fields)).relu()

    def convolve(name, x, stride=1):
        weight = tensors[f"{name}.conv.weight"]
        return functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2)

    if architecture.stride == 4:
        x = functional.max_pool2d(activate("stem", convolve("stem", x, 2)), 3, 2, 1)
    else:
        x = convolve("stem", x)
    for block, layer_count in enumerate(architecture.blocks):
        if block:
            name = f"transition{block - 1}"
            x = functional.avg_pool2d(convolve(name, activate(f"{name}_pool", x)), 2)
        for index in range(layer_count):
            name, features = f"block{block}_{index}", x
            if architecture.squeeze:
                features = convolve(f"{name}_squeeze", activate(f"{name}_squeeze", x))
            x = torch.cat([x, convolve(name, activate(name, features))], 1)
    x = activate("head_pool", x).mean((2, 3), keepdim=True)
    return convolve("head", x) + tensors["head.conv.bias"][:, None, None]


@pytest.mark.parametrize("seed", [0, 1, 3, 4, 6, 7])
def test_network_equals_a_conventional_densenet_after_a_round_trip(tmp_path, seed):
    weights, _ = generate_random_classifier(seed)
    weights.save(tmp_path / "weights")
    loaded = read_weights(tmp_path / "weights")
    assert loaded.metadata == weights.metadata
    images = torch.randn(2, 3, 44, 60, generator=torch.Generator().manual_seed(seed))
    with torch.no_grad():
        expected = run_conventional_densenet(weights, images)
        np.testing.assert_allclose(load_network(loaded)(images), expected, atol=1e-4)


def test_an_exit_runs_only_the_layers_that_it_depends_on():
    architecture = MultiScaleDenseNet((8, 8, 8), (1, 5), (8, 8, 8), squeeze=0)
    names = [layer.name for layer in architecture.build_layers(10)]
    assert names[: names.index("exit0")] == [
        *("stem", "stem1", "stem2", "layer0_2", "layer0_2_down"),
        *("exit0_0", "exit0_1", "exit0_pool"),
    ]


@pytest.mark.parametrize(
    "family, arguments, message",
    [
        (DenseNet, (12, (), 16), "blocks must have 1 to 6"),
        (DenseNet, (12, (1,) * 5, 16, 4, 0.5, 4), "blocks must have 1 to 4"),
        (DenseNet, (10, (1,), 16), "growth must be a multiple of 4"),
        (DenseNet, (512, (64,), 16), "at most 16384 channels"),
        (MultiScaleDenseNet, ((8, 8), (1,), (8,)), "the same length"),
        (MultiScaleDenseNet, ((8,), (60, 60), (8,)), "sum to at most 64"),
    ],
)
def test_invalid_hyperparameters_are_refused(family, arguments, message):
    with pytest.raises(InputError, match=message):
        family(*arguments)
