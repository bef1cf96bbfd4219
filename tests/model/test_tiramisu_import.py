"""Import of pytorch_tiramisu checkpoints, against an independent implementation of the network."""

from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.stock import MaskPredictor, Tiramisu, build_stock_network
from fcdn_edge import InputError, load
from fcdn_edge.imaging import read_rgb
from fcdn_edge.model.architecture import ARCHITECTURES
from fcdn_edge.model.resolver import load_weights
from fcdn_edge.model.tiramisu_import import TIRAMISU_MEAN, TIRAMISU_STD
from tests.helpers import get_cli_error, run_cli


def build_random_tiramisu(name, class_count):
    torch.manual_seed(0)
    network = Tiramisu(ARCHITECTURES[name], class_count).eval()
    for key, tensor in network.state_dict().items():
        if key.endswith(("norm.weight", "running_mean")):
            tensor.normal_()
    return network


def predict_mask(predictor, frame):
    return predictor(torch.tensor(frame[None]))[0].numpy()


@pytest.mark.parametrize(
    "name, class_count, key_prefix",
    [("fcdn56", 11, ""), ("fcdn67", 12, "module."), ("fcdn103", 11, "")],
)
@torch.no_grad()
def test_imported_checkpoint_matches_reference_masks(name, class_count, key_prefix):
    network = build_random_tiramisu(name, class_count)
    network.finalConv.bias.zero_()[11:] = -1e9
    state = {key_prefix + key: tensor for key, tensor in network.state_dict().items()}
    torch.save({"startEpoch": 3, "loss": 0.5, "error": 0.1, "state_dict": state}, "latest.th")
    frame = np.random.default_rng(0).integers(0, 256, (45, 70, 3), np.uint8)
    expected = predict_mask(MaskPredictor(network, TIRAMISU_MEAN, TIRAMISU_STD), frame)
    run_cli("export", "latest.th", "--fp32", "--size", "70x45")
    assert len(np.unique(expected)) > 1
    assert (load("model.onnx")(frame) == expected).mean() >= 0.999


@torch.no_grad()
def test_trained_checkpoint_matches_pytorch_on_real_frame(shared_data):
    path = shared_data / "fcdn56-pilot.pth"
    network = Tiramisu(ARCHITECTURES["fcdn56"]).eval()
    content = torch.load(path)
    network.load_state_dict(content.get("state_dict", content))
    frame = read_rgb(min((shared_data / "camvid-compact/val").iterdir()))
    expected = predict_mask(MaskPredictor(network, TIRAMISU_MEAN, TIRAMISU_STD), frame)
    assert (load(path)(frame) == expected).mean() >= 0.999
    assert (predict_mask(build_stock_network(load_weights(path)), frame) == expected).all()


@pytest.mark.parametrize("defect", ["missing", "extra", "shape", "nan"])
def test_invalid_checkpoint_is_rejected(defect):
    state = build_random_tiramisu("fcdn56", 11).state_dict()
    if defect == "missing":
        del state["finalConv.bias"]
    else:
        key = "unexpected" if defect == "extra" else "firstconv.bias"
        state[key] = torch.full((47 if defect == "shape" else 48,), torch.nan)
    torch.save(state, "a.pth")
    assert "a.pth" in get_cli_error("export", "a.pth", "--fp32")


def test_checkpoint_cannot_execute_code():
    class CreatesFileOnUnpickle:
        def __reduce__(self):
            return Path.touch, (Path("executed"),)

    torch.save({"state_dict": CreatesFileOnUnpickle()}, "a.pth")
    assert "contains pickled code" in get_cli_error("export", "a.pth", "--fp32")
    assert not Path("executed").exists()


def add_prefix(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def scale_tensors(state):
    return {key: 2 * tensor for key, tensor in state.items()}


CHECKPOINT_BUILDERS = {
    "compiled": lambda state: {"state_dict": add_prefix("module._orig_mod.", state)},
    "custom key": lambda state: {"weights": state, "epoch": 3},
    "moving average": lambda state: {"ema": scale_tensors(state), "model_state_dict": state},
    "Lightning": lambda state: {
        "state_dict": {**add_prefix("net.", state), "loss.weight": torch.ones(11)}
    },
    "objects": lambda state: {
        "state_dict": state,
        "loss": np.float64(0.3),
        "iou": np.zeros(11),
        "arguments": Namespace(data=Path("camvid")),
        "history": defaultdict(list, loss=[0.3]),
    },
}


@pytest.fixture(scope="module")
def state_dict():
    return build_random_tiramisu("fcdn56", 11).state_dict()


@pytest.mark.parametrize("wrapper", CHECKPOINT_BUILDERS)
def test_state_dict_is_found_in_a_wrapper(state_dict, wrapper):
    torch.save(CHECKPOINT_BUILDERS[wrapper](state_dict), "a.pth")
    allowed_globals = set(torch.serialization.get_safe_globals())
    tensors = load_weights("a.pth").tensors
    assert (tensors["stem.conv.weight"] == state_dict["firstconv.weight"].numpy()).all()
    assert set(torch.serialization.get_safe_globals()) == allowed_globals


def test_checkpoint_with_two_networks_is_rejected(state_dict):
    torch.save({"student": state_dict, "teacher": state_dict}, "a.pth")
    with pytest.raises(InputError, match=r"2 networks \(student, teacher\)"):
        load_weights("a.pth")


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize(
    "options, expected_message",
    [
        ({"_use_new_zipfile_serialization": False}, "legacy format of PyTorch before 1.6"),
        ({"pickle_protocol": 4}, "pickle protocol"),
        ({}, "contains pickled code"),
    ],
)
def test_intact_but_unreadable_checkpoint_is_not_called_damaged(options, expected_message):
    torch.save(torch.nn.Conv2d(1, 1, 1), "a.pth", **options)
    with pytest.raises(InputError, match=expected_message) as raised:
        load_weights("a.pth")
    assert "damaged" not in str(raised.value)


@pytest.mark.parametrize("defect", ["truncated", "modified"])
def test_damaged_checkpoint_is_called_damaged(defect):
    torch.save({"state_dict": {"firstconv.weight": torch.zeros(4096)}}, "a.pth")
    content = Path("a.pth").read_bytes()
    modified = content.replace(bytes(4096), b"\1" * 4096, 1)
    Path("a.pth").write_bytes(content[:8192] if defect == "truncated" else modified)
    with pytest.raises(InputError, match="is damaged"):
        load_weights("a.pth")
