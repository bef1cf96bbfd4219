"""Quantization-aware training."""

from dataclasses import replace

import torch

from fcdn_edge.backends.cpu.backend import CpuBackend
from fcdn_edge.calib.quantization import quantize_plan
from fcdn_edge.calib.weights_calibration import calibrate_weights
from fcdn_edge.data.formats import open_dataset
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.model.network import normalize_images
from fcdn_edge.model.resolver import load_weights
from fcdn_edge.train import trainer
from fcdn_edge.train.qat import FakeQuantizedNetwork
from tests.helpers import run_cli_json
from tests.train.helpers import BASE_SIZE, SMALL_SIZE_OPTION


def test_fake_quantization_matches_the_cpu_backend_and_propagates_gradients(synthetic_dataset):
    dataset = open_dataset(synthetic_dataset)
    weights = load_weights("fcdn56")
    weights = replace(weights, metadata=replace(weights.metadata, size=BASE_SIZE))
    calibration = calibrate_weights(weights, dataset)
    image, _ = dataset.read_resized_pair(dataset.get_split("val")[0], BASE_SIZE)
    backend = CpuBackend(quantize_plan(lower_weights(weights), calibration), BASE_SIZE)
    expected_mask = backend.infer(image)["mask"]

    network = FakeQuantizedNetwork(weights.metadata, calibration)
    state_dict = {name: torch.tensor(array) for name, array in weights.tensors.items()}
    network.import_state_dict(state_dict)
    logits = network(normalize_images(torch.tensor(image[None]), weights.metadata))
    assert (logits[0].argmax(0).numpy() == expected_mask).mean() > 0.985

    logits.square().mean().backward()
    assert all(
        parameter.grad.any()
        for name, parameter in network.named_parameters()
        if name.endswith("conv.weight")
    )


def test_qat_improves_int8_miou_and_the_export_uses_its_ranges(synthetic_dataset, monkeypatch):
    monkeypatch.setattr(trainer, "VALIDATION_COUNT", 1)
    options = ("--data", synthetic_dataset, "--init", "fcdn56", "--qat", *SMALL_SIZE_OPTION)
    # One warmup step: the same weights, ranges and frames, with a negligible update.
    baseline = run_cli_json("train", "-o", "baseline", "--epochs", 0.1, *options)
    int8_scores = run_cli_json("train", "-o", "run", "--epochs", 15, *options)["validation_int8"]
    assert int8_scores["miou"] > baseline["validation_int8"]["miou"] + 1
    assert run_cli_json("train", "-o", "run", "--resume")["validation_int8"] == int8_scores

    bounds = ("--max-drop", 5, "--max-class-drop", 30)
    export_result = run_cli_json("export", "run", "--int8", "--data", synthetic_dataset, *bounds)
    assert export_result["ranges"] == "stored"
    assert export_result["verdict"]["exported"] == int8_scores
