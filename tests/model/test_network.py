"""The PyTorch network, and its equivalents with shared normalization and with recomputation."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fcdn_edge.model.architecture import ARCHITECTURES
from fcdn_edge.model.network import Network, load_network, normalize_images
from fcdn_edge.train.shared_norm import FoldedNorm, SharedNormNetwork, has_shared_norms
from tests.helpers import generate_random_case


@pytest.mark.parametrize(
    "name, expected_count", [("fcdn56", 1_376_795), ("fcdn67", 3_463_243), ("fcdn103", 9_322_091)]
)
def test_parameter_count_matches_published_network(name, expected_count):
    network = Network(ARCHITECTURES[name], 11)
    assert sum(parameter.numel() for parameter in network.parameters()) == expected_count


@pytest.mark.parametrize("training", [True, False])
def test_shared_norm_network_matches_network_with_equal_normalizations(training):
    weights, frame = generate_random_case(2)
    metadata = weights.metadata
    original = SharedNormNetwork(metadata.architecture, len(metadata.classes))
    for tensor in original.norms.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.2, 1.5)
    state = original.export_state_dict()
    shared_weights = replace(
        weights, tensors={name: tensor.numpy().copy() for name, tensor in state.items()}
    )
    assert has_shared_norms(shared_weights) and not has_shared_norms(weights)

    reloaded = SharedNormNetwork(metadata.architecture, len(metadata.classes))
    reloaded.import_state_dict(state)
    images = normalize_images(torch.tensor(np.stack([frame, 255 - frame])), metadata)
    networks = reloaded, load_network(shared_weights)
    outputs = [
        network.double().train(training)(images[..., :48, :48].double()) for network in networks
    ]
    torch.testing.assert_close(*outputs)
    for output in outputs:
        output.square().mean().backward()
    torch.testing.assert_close(*(network.stem.conv.weight.grad for network in networks))


def test_folded_norm_approximates_batch_norm():
    torch.manual_seed(0)
    x = (torch.randn(4, 12, 96, 96) * 3 + 1).contiguous(memory_format=torch.channels_last)
    folded_norm = FoldedNorm(12)
    batch_norm = torch.nn.BatchNorm2d(12)
    assert (folded_norm(x) - batch_norm(x)).abs().mean() < 0.02
    torch.testing.assert_close(folded_norm.running_var, batch_norm.running_var, rtol=0.01, atol=0)


def measure_backward_pass(recompute):
    """Return the stem's gradient, and the number of bytes saved for the backward pass."""
    torch.manual_seed(0)
    network = Network(ARCHITECTURES["fcdn67"], 11, recompute=recompute)
    storage_sizes = {}

    def record_storage(tensor):
        storage = tensor.untyped_storage()
        storage_sizes[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        loss = network(torch.randn(1, 3, 64, 64)).square().mean()
    loss.backward()
    return network.stem.conv.weight.grad, sum(storage_sizes.values())


def test_recomputation_gives_same_gradients_with_less_memory():
    baseline_gradient, baseline_bytes = measure_backward_pass(recompute=False)
    gradient, saved_bytes = measure_backward_pass(recompute=True)
    torch.testing.assert_close(baseline_gradient, gradient)
    assert saved_bytes < baseline_bytes / 2.5
