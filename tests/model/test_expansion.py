"""Initialization of a larger network from trained weights."""

from dataclasses import replace

import pytest
import torch

from fcdn_edge.model.architecture import ARCHITECTURES
from fcdn_edge.model.expansion import expand_weights
from fcdn_edge.model.network import Network, load_network, normalize_images
from fcdn_edge.model.resolver import load_weights
from fcdn_edge.model.weights import Weights
from fcdn_edge.train.shared_norm import has_shared_norms
from tests.helpers import VARIANT_SEEDS, generate_random_case


def expand_into_random_network(weights, architecture, seed):
    torch.manual_seed(seed)
    metadata = replace(weights.metadata, architecture=architecture)
    state = Network(architecture, len(metadata.classes)).export_state_dict()
    tensors = {name: tensor.numpy() for name, tensor in state.items()}
    return expand_weights(weights, Weights(metadata, tensors))


@pytest.mark.parametrize("seed", [0, 1, *VARIANT_SEEDS])
@torch.no_grad()
def test_expansion_preserves_logits(seed):
    small, frame = generate_random_case(seed)
    architecture = small.metadata.architecture
    large_architecture = replace(
        architecture,
        growth=tuple(2 * growth_rate for growth_rate in architecture.growth_rates),
        stem=architecture.stem + 4,
        bottleneck=architecture.bottleneck + 1,
        blocks=tuple(layer_count + 1 if layer_count else 0 for layer_count in architecture.blocks),
    )
    large = expand_into_random_network(small, large_architecture, seed)
    images = normalize_images(torch.tensor(frame[None]), small.metadata)
    assert large.metadata.architecture == large_architecture
    torch.testing.assert_close(load_network(small)(images), load_network(large)(images))


def test_expansion_of_fcdn56_to_fcdn67_preserves_shared_norms():
    expanded = expand_into_random_network(load_weights("fcdn56"), ARCHITECTURES["fcdn67"], 0)
    assert has_shared_norms(expanded)
