"""Tests of classifiers on the `tensorrt` backend, with fakes and with real TensorRT-RTX."""

from contextlib import closing

import pytest

from fcdn_edge.backends.pool import open_backend_pool
from fcdn_edge.onnx_model.serialization import deserialize_model
from fcdn_edge.utils.timing import StageTimer
from tests.backends.classifiers import ARCHITECTURES, assert_outputs_match, generate_classifier
from tests.backends.tensorrt.test_rtx_builds import build_and_list_layers


@pytest.mark.parametrize("name, is_integrated", [("7x7 stem", True), ("early exit", False)])
def test_outputs_match_numpy_reference(install_fake_gpu, name, is_integrated):
    install_fake_gpu(is_integrated=is_integrated)
    model, frames = generate_classifier(ARCHITECTURES[name])
    with closing(open_backend_pool(model, "tensorrt")) as pool:
        results = [pool.compute_outputs([frame], StageTimer())[0] for frame in frames]
        assert (pool.infer_batch(frames[:1])[0] == results[0]["logits"]).all()
    assert_outputs_match(results, model.plan, frames, tolerance=0.01)


def list_convolution_types(model, monkeypatch):
    """Build `model` from its file's graph, and return the input type of each convolution."""
    layers = build_and_list_layers(deserialize_model(model.serialize({}), "model"), monkeypatch)
    return [
        layer["Inputs"][0]["Datatype"] for layer in layers if layer["LayerType"] == "correlation"
    ]


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("precision, input_type", [("int8", "Int8"), ("fp16", "Half")])
def test_convolutions_after_the_stem_are_built_in_the_models_precision(
    rtx, monkeypatch, name, precision, input_type
):
    model, _ = generate_classifier(ARCHITECTURES[name], precision=precision)
    _, *input_types = list_convolution_types(model, monkeypatch)
    convolution_count = sum(step.operator == "convolution" for step in model.plan)
    assert input_types.count(input_type) >= convolution_count - 1


def test_layers_outside_int8_use_fp16_if_it_keeps_the_logits(rtx, monkeypatch):
    model, _ = generate_classifier(ARCHITECTURES["early exit"], is_linear=True)
    assert set(list_convolution_types(model, monkeypatch)) == {"Half", "Int8"}
