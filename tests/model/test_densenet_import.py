"""The import of timm's and torchvision's DenseNets, against a functional PyTorch forward pass."""

import json
import sys
from itertools import count
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn import functional

from fcdn_edge.backends.onnx_runtime import OnnxRuntimeBackend
from fcdn_edge.calib.calibration_data import render_synthetic_frames
from fcdn_edge.errors import InputError
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.model import hub
from fcdn_edge.model.classifiers import CLASSIFIERS
from fcdn_edge.model.resolver import load_weights, resolve_model
from fcdn_edge.onnx_model.serialization import create_model

REPOSITORY = "hf:timm/densenet121.tv_in1k"


def compute_logits(state, image, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    def activate(x, name):
        fields = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(state[f"features.{name}.{key}"] for key in fields)).relu()

    def convolve(x, name, **options):
        return functional.conv2d(x, state[f"features.{name}.weight"], **options)

    x = ((torch.tensor(image) / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(2, 0, 1)
    x = activate(convolve(x[None], "conv0", stride=2, padding=3), "norm0")
    x = functional.max_pool2d(x, 3, 2, 1)
    for block in count(1):
        for layer in count(1):
            name = f"denseblock{block}.denselayer{layer}"
            if f"features.{name}.conv1.weight" not in state:
                break
            y = convolve(activate(x, f"{name}.norm1"), f"{name}.conv1")
            y = convolve(activate(y, f"{name}.norm2"), f"{name}.conv2", padding=1)
            x = torch.cat([x, y], 1)
        name = f"transition{block}"
        if f"features.{name}.conv.weight" not in state:
            break
        x = functional.avg_pool2d(convolve(activate(x, f"{name}.norm"), f"{name}.conv"), 2)
    x = activate(x, "norm5").mean((2, 3))
    return functional.linear(x, state["classifier.weight"], state["classifier.bias"])[0].numpy()


def generate_state(class_count=3):
    """Return a DenseNet whose transitions get 20 and 14 channels, and write 10 and 7."""
    generator = torch.Generator().manual_seed(0)
    state = {}

    def add_layer(norm_name, width, weight_name, *shape):
        for field in ("weight", "bias", "running_mean", "running_var"):
            values = torch.rand(width, generator=generator)
            state[f"features.{norm_name}.{field}"] = values + 0.5 * (field != "running_mean")
        state[f"features.{norm_name}.num_batches_tracked"] = torch.tensor(1)
        state[f"{weight_name}.weight"] = torch.randn(shape, generator=generator) / shape[1]

    add_layer("norm0", 8, "features.conv0", 8, 3, 7, 7)
    width = 8
    for block, layer_count in enumerate((3, 1, 2), 1):
        if block > 1:
            name = f"transition{block - 1}"
            add_layer(f"{name}.norm", width, f"features.{name}.conv", width // 2, width, 1, 1)
            width //= 2
        for layer in range(1, layer_count + 1):
            name = f"denseblock{block}.denselayer{layer}"
            add_layer(f"{name}.norm1", width, f"features.{name}.conv1", 8, width, 1, 1)
            add_layer(f"{name}.norm2", 8, f"features.{name}.conv2", 4, 8, 3, 3)
            width += 4
    add_layer("norm5", width, "classifier", class_count, width)
    return state | {"classifier.bias": torch.randn(class_count, generator=generator)}


def save_timm_directory(state, **config):
    safetensors.torch.save_file(state, "model.safetensors")
    config = {"architecture": "densenet121", "pretrained_cfg": {}, **config}
    Path("config.json").write_text(json.dumps(config))


def assert_logits_equal(weights, state, **normalization):
    (image,) = render_synthetic_frames(weights.metadata.size, 1)
    graph = create_model(weights, lower_weights(weights), "fp32").graph
    logits = OnnxRuntimeBackend(graph).infer(image)["logits"]
    np.testing.assert_allclose(logits, compute_logits(state, image, **normalization), atol=1e-3)


@pytest.fixture
def fake_hub(monkeypatch):
    """Serve every repository but the one of ImageNet's names from the working directory."""

    def download_file(repository, file_name):
        if repository == hub.IMAGENET_NAMES_REPOSITORY or not Path(file_name).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError("offline")
        return file_name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    hub.download_hub_file.cache_clear()
    yield
    hub.download_hub_file.cache_clear()


def test_the_published_densenet121_equals_the_reference():
    weights = load_weights(REPOSITORY, "classify")
    assert weights.metadata.architecture == CLASSIFIERS["densenet121"]
    names = weights.metadata.classes.names
    assert (names[1], names[517], len(set(names))) == ("goldfish", "crane (517)", 1000)
    assert_logits_equal(weights, safetensors.torch.load_file(resolve_model(REPOSITORY)[0]))


def test_a_wrapped_checkpoint_with_old_keys_and_a_new_head_equals_the_reference():
    state = generate_state()
    old_state = {}
    for key, tensor in state.items():
        for name in ("norm1", "norm2", "conv1", "conv2"):
            key = key.replace(name, f"{name[:4]}.{name[4]}")
        old_state["module." + key.replace("classifier", "classifier.1")] = tensor
    torch.save({"epoch": 3, "state_dict": old_state}, "best.pth")
    weights = load_weights("best.pth", "classify")
    assert (weights.metadata.classes.names, weights.metadata.crop_fraction) == (tuple("012"), 0.875)
    assert_logits_equal(weights, state)


@pytest.mark.parametrize("label_names", [["a", "b", "c"], {"2": "c", "0": "a", "1": "b"}])
def test_a_config_sets_the_preprocessing_and_the_names_without_pytorch(monkeypatch, label_names):
    state = generate_state()
    normalization = {"mean": (0.2, 0.5, 0.6), "std": (0.5, 0.3, 0.1)}
    preprocessing = {"input_size": [3, 50, 70], "crop_pct": 0.95, **normalization}
    save_timm_directory(state, pretrained_cfg=preprocessing, label_names=label_names)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        weights = load_weights("model.safetensors", "classify")
    metadata = weights.metadata
    assert (metadata.size, metadata.crop_fraction) == ((70, 50), 0.95)
    assert metadata.classes.names == ("a", "b", "c")
    assert_logits_equal(weights, state, **normalization)


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"features.conv0.weight": (8, 3, 3, 3)}, {}, "got a 3x3 convolution of 3"),
        ({"features.pool0.1.filt": (8, 1, 3, 3)}, {}, "pool0.1.filt is not part of"),
        ({"classifier.2.weight": (3, 3)}, {}, "classifier.2.weight is not part of"),
        ({"classifier.weight": (3, 30)}, {}, r"must be float32 \(3, 15, 1, 1\)"),
        ({}, {"architecture": "densenetblur121d"}, "got 'densenetblur121d'"),
        ({}, {"model_args": {"act_layer": "gelu"}}, "got 'gelu'"),
        ({}, {"global_pool": "max"}, "got 'max'"),
        ({}, {"label_names": ["a", "b"]}, "must have 3 elements, got 2"),
    ],
)
def test_a_network_that_would_compute_something_else_is_refused(tensors, config, message):
    changes = {key: torch.ones(shape) for key, shape in tensors.items()}
    save_timm_directory(generate_state() | changes, **config)
    with pytest.raises(InputError, match=message):
        load_weights("model.safetensors", "classify")


def test_a_repository_of_another_architecture_is_refused_before_its_weights_download(fake_hub):
    Path("config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')
    with pytest.raises(InputError, match="hf:a/b is not a timm DenseNet"):
        load_weights("hf:a/b", "classify")


def test_a_failed_download_names_its_cause(fake_hub, monkeypatch):
    with pytest.raises(InputError, match="network connection"):
        load_weights("hf:a/b", "classify")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match="with the hub extra"):
        load_weights("hf:a/b", "classify")


def test_unavailable_imagenet_names_become_indices(fake_hub, caplog):
    save_timm_directory(generate_state(1000))
    assert load_weights("hf:a/b", "classify").metadata.classes.names[7] == "7"
    assert "named by their indices" in caplog.text
