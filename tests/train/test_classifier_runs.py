"""Complete runs of classifiers: from scratch, resumed and fine-tuned."""

import csv
import itertools
import shutil
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fcdn_edge
from fcdn_edge.data.classification import open_classification_dataset
from fcdn_edge.model.classifiers import CLASSIFIERS, DenseNet
from fcdn_edge.model.resolver import load_weights
from fcdn_edge.train import recipes, trainer
from fcdn_edge.train.classifier_trainer import compute_exit_loss
from fcdn_edge.train.distributed import TrainingContext
from fcdn_edge.types import Classes
from tests.helpers import (
    ROOT,
    generate_random_classifier,
    get_cli_error,
    run_cli,
    run_cli_json,
)

COLOR_NAMES = ("red", "green", "blue")
MSDNET_TOML = 'family = "msdnet"\ngrowth = [4, 8]\nblocks = [1, 1]\nstem = [4, 8]\nexit_width = 24'


def write_color_dataset(directory, names=COLOR_NAMES, side=32):
    """Write 20 noisy images of each class, in which one color channel is brighter."""
    rng = np.random.default_rng(0)
    for (channel, name), index in itertools.product(enumerate(names), range(20)):
        image = rng.integers(0, 180, (side, side, 3), np.uint8)
        image[..., channel] += 60
        Path(directory, name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(directory, name, f"{index}.bmp"))


@pytest.fixture(autouse=True)
def prepare_small_runs(isolate_working_directory, monkeypatch):
    write_color_dataset("colors")
    Path("msdnet.toml").write_text(MSDNET_TOML)
    monkeypatch.setattr(trainer, "VALIDATION_COUNT", 1)
    # This narrow network needs higher learning rates to converge in 48 steps.
    phases = (replace(recipes.CLASSIFIER.phases[0], lr_factor=3),)
    monkeypatch.setattr(recipes, "CLASSIFIER", replace(recipes.CLASSIFIER, phases=phases))


@pytest.fixture
def skip_curves(monkeypatch):
    """Plotting takes longer than these runs' steps."""
    monkeypatch.setattr(trainer, "write_curves", lambda *arguments: None)


def test_every_exit_learns_and_the_runtime_reproduces_the_score():
    options = ("--model", "msdnet.toml", "--epochs", 8, "--batch-size", 9)
    result = run_cli_json("train", "--data", "colors", "-o", "run", *options)
    assert result["exit_top1"] == [100, 100]
    assert result["validation"]["confusion"] == (2 * np.eye(3)).tolist()
    metadata = load_weights("run", "classify").metadata
    assert metadata.classes.names == ("blue", "green", "red")
    assert metadata.notes["validation_top1"] == result["exit_top1"]
    assert (metadata.notes["steps"], metadata.notes["crops"]) == (48, 8 * 54)
    assert str(Path.cwd()) not in str(metadata.notes)
    (row,) = csv.DictReader(Path("run/log.csv").read_text().splitlines())
    assert float(row["epoch"]) == 8 and float(row["val_top1"]) == 100
    assert Image.open("run/curves.png").format == "PNG"
    assert fcdn_edge.evaluate(fcdn_edge.load("run", "onnxruntime"), "colors").top1 == 100


def test_loss_is_the_mean_smoothed_cross_entropy_of_the_exits():
    logits = np.random.default_rng(0).normal(size=(3, 5, 4))
    labels = np.array([0, 3, 1, 1, 2])
    log_probabilities = logits - np.log(np.exp(logits).sum(2, keepdims=True))
    expected = -((0.9 * np.eye(4)[labels] + 0.1 / 4) * log_probabilities).sum(2).mean()
    loss = compute_exit_loss(torch.tensor(logits), torch.tensor(labels))
    assert float(loss) == pytest.approx(expected, rel=1e-5)


def test_interrupted_run_resumes_to_identical_weights(monkeypatch, skip_curves):
    options = {"model": "msdnet.toml", "epochs": 2, "batch_size": 16, "memory_efficient": True}
    fcdn_edge.train_model("colors", "uninterrupted", **options)
    save_counter = itertools.count()
    original_save = torch.save

    def interrupt_every_fourth_save(*arguments):
        if next(save_counter) % 4 == 3:
            raise KeyboardInterrupt
        original_save(*arguments)

    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(torch, "save", interrupt_every_fourth_save)
    with pytest.raises(KeyboardInterrupt):
        fcdn_edge.train_model("colors", "run", **options)
    assert "with task classify" in get_cli_error("train", "-o", "run", "--resume", "--task=segment")
    Path("colors").rename("moved")
    while not Path("run/weights.safetensors").exists():
        with suppress(KeyboardInterrupt):
            fcdn_edge.resume_training("run", "moved")
    assert load_weights("run", None).digest == load_weights("uninterrupted", None).digest


def test_stored_checkpoint_of_format_4_resumes(skip_curves):
    Path("run").mkdir()
    shutil.copy(ROOT / "tests/stored/4/checkpoint.pt", "run")
    options = ("--data", "colors", "--model", "msdnet.toml", "--size", "32x32", "--epochs", 8)
    output = run_cli("train", "-o", "run", "--resume", *options).stdout
    assert "top-1 100.0%, 100.0% by exit" in output
    assert load_weights("run", None).metadata.notes["steps"] == 48


@pytest.mark.parametrize("seed", [1, 2], ids=["densenet", "msdnet"])
def test_init_keeps_the_preprocessing_and_the_head_rows_of_known_classes(seed, skip_curves):
    weights, _ = generate_random_classifier(seed)
    names = ("Red", "Blue", *weights.metadata.classes.names[2:])
    preprocessing = {"mean": (1, 2, 3), "std": (50, 60, 70), "crop_fraction": 0.9}
    metadata = replace(weights.metadata, classes=Classes(names), **preprocessing)
    replace(weights, metadata=metadata).save(Path("init.safetensors"))
    fcdn_edge.train_model("colors", "run", init="init.safetensors", epochs=0.1)
    tuned = load_weights("run", "classify")
    assert replace(tuned.metadata, classes=metadata.classes, notes={}) == metadata
    head_names = tuple(f"{x.name}.conv" for x in metadata.layers if x.kind == "linear")
    for name, tensor in weights.tensors.items():
        if name.startswith(head_names):
            tensor = np.stack([tensor[1], tensor.mean(0), tensor[0]])
        if "running" not in name:
            assert np.allclose(tuned.tensors[name], tensor, atol=1e-3), name
    assert tuned.digest != weights.digest


@pytest.mark.parametrize(
    "side, size, expected_name, expected_size",
    [
        (32, None, "densenet-bc40", (32, 32)),
        (100, None, "densenet121", (224, 224)),
        (100, (48, 32), "densenet-bc40", (48, 32)),
    ],
)
def test_default_model_depends_on_the_image_size(
    monkeypatch, skip_curves, side, size, expected_name, expected_size
):
    monkeypatch.setitem(CLASSIFIERS, "densenet-bc40", DenseNet(4, (1,), 4))
    monkeypatch.setitem(CLASSIFIERS, "densenet121", DenseNet(4, (1,), 4, stride=4))
    write_color_dataset("data", side=side)
    options = {"task": "classify", "size": size, "epochs": 0.01, "batch_size": 2}
    metadata = load_weights(fcdn_edge.train_model("data", "run", **options).weights, None).metadata
    assert (metadata.architecture, metadata.size) == (CLASSIFIERS[expected_name], expected_size)


@pytest.mark.parametrize(
    "options, message",
    [
        (("--recipe", "paper"), "--recipe paper does not apply to --task classify"),
        (("--teacher", "fcdn56"), "--teacher does not apply"),
        (("--backbone", "backbone"), "--backbone does not apply"),
        (("--class-map", "cityscapes"), "--class-map does not apply"),
        (("--data-weight", 1), "--data-weight does not apply"),
        (("--every", 2), "--every does not apply"),
        (("--qat",), "--qat does not apply"),
        (("--data", "colors/red"), "takes one --data, got 2"),
        (("--batch-size", 1), "at least 2"),
        (("--size", "28x28"), "at least 32 pixels"),
        (("--model", "fcdn56"), "fcdn56 is a segmentation model"),
        (("--init", "fcdn-lite"), "fcdn-lite is a segmentation model"),
        (("--model", "resnet"), "one of densenet40"),
        (("--model", "msdnet", "--task", "segment"), "msdnet is a classifier"),
        (("--model", "msdnet", "--init", "init.safetensors"), "does not have the architecture"),
    ],
)
def test_invalid_option_is_refused_before_output_is_created(options, message):
    generate_random_classifier(0)[0].save(Path("init.safetensors"))
    assert message in get_cli_error(
        "train", "--task", "classify", "--data", "colors", "-o", "run", *options
    )
    assert not Path("run").exists()


@pytest.mark.parametrize("split", ["train", "val"])
def test_unreadable_image_is_reported_before_training(split):
    path = open_classification_dataset("colors").get_split(split).images[-1]
    path.write_bytes(b"")
    message = get_cli_error("train", "--data", "colors", "-o", "run", "--model", "msdnet.toml")
    assert f"{path} is not a readable image" in message
    assert not Path("run").exists()


def test_training_split_of_one_class_is_refused():
    write_color_dataset("data/train", COLOR_NAMES[:1])
    write_color_dataset("data/val")
    with pytest.raises(fcdn_edge.InputError, match="fewer than two classes"):
        fcdn_edge.train_model("data", "run", model="msdnet.toml")


@pytest.mark.gpu
def test_cuda_graph_trains_like_eager_steps(monkeypatch):
    monkeypatch.setattr(TrainingContext, "autocast", lambda self: nullcontext())
    heads = []
    for is_capturable in (True, False):
        recipe = replace(recipes.CLASSIFIER, is_capturable=is_capturable)
        monkeypatch.setattr(recipes, "CLASSIFIER", recipe)
        options = {"model": "msdnet.toml", "epochs": 8, "batch_size": 9}
        result = fcdn_edge.train_model("colors", f"run-{is_capturable}", **options)
        assert result.exit_top1 == (100, 100)
        heads.append(load_weights(result.weights, None).tensors["exit1.conv.weight"])
    assert np.linalg.norm(heads[0] - heads[1]) < 0.1 * np.linalg.norm(heads[1])
