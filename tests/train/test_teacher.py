"""Fitting a teacher on a pretrained backbone, and training on its cached soft labels."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fcdn_edge
from fcdn_edge.model.network import normalize_images
from fcdn_edge.synthetic.scene import StreetScene
from fcdn_edge.train import footage, trainer
from fcdn_edge.train.soft_labels import SoftLabeler
from fcdn_edge.train.teacher_network import load_teacher_network
from fcdn_edge.types import IGNORE_INDEX, Size
from tests.helpers import get_cli_error, run_cli_json
from tests.train.helpers import BASE_SIZE, CPU_CONTEXT, write_tiny_backbone
from tests.videos import FRAME_COUNT


@pytest.fixture(scope="module")
def teacher_result(synthetic_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("teacher")
    backbone = str(write_tiny_backbone(directory / "dinov2"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(trainer, "VALIDATION_COUNT", 1)
        return fcdn_edge.train_model(
            synthetic_dataset, directory / "run", backbone=backbone, size=(64, 48), epochs=25
        )


@pytest.fixture(autouse=True)
def use_empty_cache(monkeypatch):
    monkeypatch.setenv("FCDN_CACHE", str(Path("cache").resolve()))


def test_teacher_converges_and_its_run_resumes(teacher_result):
    assert teacher_result.validation.pixel_accuracy > 60
    shutil.copytree(
        teacher_result.weights.parent, "run", ignore=shutil.ignore_patterns("teacher.*")
    )
    assert run_cli_json("train", "-o", "run", "--resume")["validation"]["miou"] == pytest.approx(
        teacher_result.validation.miou
    )


def test_soft_labels_are_the_top_two_classes_and_survive_a_damaged_cache(teacher_result):
    images = [StreetScene(1).render(0, size)[0] for size in (Size(64, 48), Size(48, 64))]
    labeler = SoftLabeler(teacher_result.weights, CPU_CONTEXT)
    soft_labels = labeler.read_predictions(images)
    network, _ = load_teacher_network(teacher_result.weights)
    for image, (first_class, _, first_share) in zip(images, soft_labels, strict=True):
        with torch.no_grad(), CPU_CONTEXT.autocast():
            logits = network(normalize_images(torch.tensor(image[None]), network.metadata))
        probabilities, _ = logits[0].float().softmax(0).topk(2, 0)
        assert (first_class == logits[0].argmax(0).numpy()).all()
        expected_share = 255 * probabilities[0] / probabilities.sum(0)
        assert np.abs(first_share - expected_share.numpy()).max() < 0.51

    damaged_entry, _ = (path for path in Path("cache/soft-labels").iterdir() if not path.suffix)
    damaged_entry.write_bytes(damaged_entry.read_bytes()[:-9])
    assert all(map(np.array_equal, labeler.read_predictions(images), soft_labels))


def test_frozen_teacher_labels_only_frames_that_lack_exact_labels(teacher_result):
    image, labels = StreetScene(1).render(0, Size(64, 48))
    dense_labels, sparse_labels = labels.copy(), labels.copy()
    dense_labels[:8] = sparse_labels[:24] = IGNORE_INDEX
    labeler = SoftLabeler(teacher_result.weights, CPU_CONTEXT)
    copied, predicted = labeler.read_soft_labels([(image, dense_labels), (image, sparse_labels)])
    assert np.array_equal(copied, [dense_labels, dense_labels, np.full_like(labels, 255)])
    assert np.array_equal(predicted, labeler.read_predictions([image])[0])


def test_student_trains_on_footage_and_resumes_without_running_the_teacher(
    teacher_result, synthetic_dataset, small_weights_path, clip_path, image_directory, monkeypatch
):
    monkeypatch.setattr(trainer, "VALIDATION_COUNT", 1)
    data = ("--data", synthetic_dataset, "--data", clip_path, "--data", image_directory)
    options = ("--teacher", teacher_result.weights.parent, "--init", small_weights_path)
    result = run_cli_json("train", "-o", "run", *data, *options, "--epochs", 2)
    assert result["validation_int8"]["pixel_accuracy"] > 50
    assert result["crops"] >= 2 * (8 + 1 + FRAME_COUNT)
    monkeypatch.delattr(SoftLabeler, "_predict_batch")
    assert run_cli_json("train", "-o", "run", "--resume")["validation"] == result["validation"]


def test_video_frames_are_extracted_again_only_if_the_video_changes(clip_path, monkeypatch):
    monkeypatch.setattr(footage, "VIDEO_FRAME_STRIDE", 2)
    video_path = Path(shutil.copy(clip_path, "drive.mp4"))
    paths = footage.list_unlabeled_frames(video_path, BASE_SIZE)
    assert len({path.read_bytes() for path in paths}) == (FRAME_COUNT + 1) // 2
    inode = paths[0].stat().st_ino
    assert footage.list_unlabeled_frames(video_path, BASE_SIZE)[0].stat().st_ino == inode
    video_path.write_bytes(video_path.read_bytes() + b"\0\0\0\10free")
    assert footage.list_unlabeled_frames(video_path, BASE_SIZE)[0] != paths[0]


def test_invalid_backbone_and_damaged_teacher_are_refused(teacher_result, synthetic_dataset):
    arguments = ("train", "--data", synthetic_dataset, "-o", "run")
    Path("resnet").mkdir()
    assert "cannot load the backbone" in get_cli_error(*arguments, "--backbone", "resnet")
    Path("resnet/config.json").write_text('{"model_type": "resnet"}')
    assert "is a resnet model" in get_cli_error(*arguments, "--backbone", "resnet")
    shutil.copy(teacher_result.weights, ".")
    assert "backbone" in get_cli_error(*arguments, "--teacher", "teacher.safetensors")
    Path("teacher.safetensors").write_bytes(teacher_result.weights.read_bytes()[:-9])
    assert "cannot read the teacher" in get_cli_error(*arguments, "--teacher", ".")
    assert not Path("run").exists()
