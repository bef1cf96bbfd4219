"""Saving, loading and validation of weights files."""

import json
from pathlib import Path

import pytest
import safetensors.numpy

from fcdn_edge import InputError
from fcdn_edge.model.resolver import load_weights
from fcdn_edge.model.weights import _compute_sha256
from tests.helpers import generate_random_case


def test_weights_round_trip_with_any_file_suffix():
    weights, _ = generate_random_case(0)
    weights.save(Path("anything.onnx"))
    loaded = load_weights("anything.onnx")
    assert (loaded.metadata, loaded.digest) == (weights.metadata, weights.digest)


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"format": 99}, "upgrade fcdn-edge"),
        ({"size": [8, 8]}, "at least 32"),
        ({"std": [0, 1, 1]}, "std must be positive"),
        ({"architecture": {"growth": 12, "blocks": [4], "bottleneck": 4}}, "tensor"),
        ({"architecture": {"growth": 10**9, "blocks": [4], "bottleneck": 4}}, "multiple of 4"),
        ({"classes": None}, "classes"),
    ],
)
def test_weights_with_invalid_metadata_are_rejected(overrides, message):
    weights, _ = generate_random_case(0)
    weights.save(Path("valid"))
    with safetensors.safe_open("valid", "np") as file:
        metadata_json = json.dumps(json.loads(file.metadata()["fcdn_edge"]) | overrides)
    header = {
        "fcdn_edge": metadata_json,
        "fcdn_edge.sha256": _compute_sha256(metadata_json.encode(), weights.tensors),
    }
    safetensors.numpy.save_file(weights.tensors, "invalid", header)
    with pytest.raises(InputError, match=message):
        load_weights("invalid")
