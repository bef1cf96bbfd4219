"""Inference, training and distillation with architectures other than the published three."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fcdn_edge
from fcdn_edge.backends.cpu.backend import CpuBackend
from fcdn_edge.calib.observers import PlanObserver
from fcdn_edge.calib.quantization import quantize_plan
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.model.network import load_network, normalize_images
from fcdn_edge.train import trainer
from fcdn_edge.train.distillation import TEMPERATURE, Teacher
from fcdn_edge.train.qat import FakeQuantizedNetwork
from fcdn_edge.types import Size
from tests.helpers import (
    VARIANT_SEEDS,
    build_integer_plan,
    generate_random_case,
    get_cli_error,
    run_cli_json,
)
from tests.model.configs import SMALL_VARIANT_TOML


@pytest.fixture
def config_path(monkeypatch):
    """The path of a small variant's TOML file. Training validates only once, to save time."""
    monkeypatch.setattr(trainer, "VALIDATION_COUNT", 1)
    Path("small.toml").write_text(SMALL_VARIANT_TOML)
    return "small.toml"


@pytest.mark.parametrize("seed", VARIANT_SEEDS)
@torch.no_grad()
def test_cpu_backend_selects_class_with_nearly_maximal_pytorch_logit(seed):
    weights, frame = generate_random_case(seed)
    images = normalize_images(torch.tensor(frame[None]), weights.metadata)
    logits = load_network(weights)(images)[0].numpy()
    backend = CpuBackend(build_integer_plan(weights, frame), Size.from_image(frame))
    mask = backend.infer(frame)["mask"]
    logit_gap = logits.max(0) - np.take_along_axis(logits, mask[None], 0)[0]
    assert logit_gap.max() < 0.2 * logits.std()
    assert (logit_gap == 0).mean() > 0.9


@pytest.mark.parametrize("seed", [101, 103])
def test_qat_network_approximates_float_gradients_and_matches_cpu_backend(seed):
    weights, frame = generate_random_case(seed)
    plan = lower_weights(weights)
    size = Size.from_image(frame)
    calibration = PlanObserver(plan, [frame], 1).compute_calibration("minmax")
    float_network = load_network(weights)
    qat_network = FakeQuantizedNetwork(weights.metadata, calibration)
    qat_network.import_state_dict(float_network.export_state_dict())
    images = normalize_images(torch.tensor(frame[None]), weights.metadata)
    float_network(images).square().mean().backward()
    qat_logits = qat_network(images)
    qat_logits.square().mean().backward()
    float_gradient = float_network.stem.conv.weight.grad
    qat_gradient = qat_network.stem.conv.weight.grad
    assert (float_gradient - qat_gradient).norm() < 0.25 * float_gradient.norm()
    mask = CpuBackend(quantize_plan(plan, calibration), size).infer(frame)["mask"]
    assert (qat_logits[0].argmax(0).numpy() == mask).mean() > 0.985


def test_variant_from_toml_trains_exports_and_resumes(synthetic_dataset, config_path):
    options = ["--data", synthetic_dataset, "-o", "run", "--model", config_path]
    options += ["--size", "64x48", "--epochs", 100]
    trained = run_cli_json("train", *options)
    assert trained["validation_int8"]["pixel_accuracy"] > 70
    exported = run_cli_json("export", "run", "--int8", "--max-drop", 5, "--max-class-drop", 30)
    assert exported["backend"] == "cpu"
    assert run_cli_json("train", *options, "--resume")["validation"] == trained["validation"]
    error = get_cli_error("train", "-o", "run", "--resume", "--model", "fcdn67")
    assert "started with model" in error


def test_distillation_loss_matches_definition_of_kl_divergence():
    weights, frame = generate_random_case(0)
    pixels = torch.tensor(frame[None])
    teacher_logits = load_network(weights)(normalize_images(pixels, weights.metadata))
    student_logits = torch.randn_like(teacher_logits)
    p = (teacher_logits / TEMPERATURE).softmax(1)
    q = (student_logits / TEMPERATURE).softmax(1)
    divergence = (p * (p / q).log()).sum(1).mean()
    loss = Teacher(weights, torch.device("cpu")).compute_loss(student_logits, pixels)
    torch.testing.assert_close(loss, divergence * TEMPERATURE**2)


def test_student_learns_unlabeled_class_from_teacher(synthetic_dataset, config_path):
    options = {"model": config_path, "size": (64, 48), "epochs": 80}
    teacher = fcdn_edge.train_model(synthetic_dataset, "teacher", **options)
    shutil.copytree(synthetic_dataset, "without_road")
    for path in Path("without_road/train/masks").iterdir():
        labels = np.array(Image.open(path))
        Image.fromarray(np.where(labels == 3, 255, labels).astype(np.uint8)).save(path)
    student = fcdn_edge.train_model("without_road", "student", teacher=teacher.weights, **options)
    assert student.validation.iou["Road"] > 50


def test_teacher_with_different_classes_is_rejected(synthetic_dataset):
    weights, _ = generate_random_case(0)
    weights.save(Path("other"))
    assert "classes" in get_cli_error(
        "train", "--data", synthetic_dataset, "-o", "run", "--teacher", "other"
    )
