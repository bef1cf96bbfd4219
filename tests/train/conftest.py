"""Fixtures for the training tests."""

import itertools
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from fcdn_edge.model.architecture import ARCHITECTURES, Architecture
from fcdn_edge.model.resolver import load_weights
from fcdn_edge.synthetic.scene import StreetScene
from fcdn_edge.train import trainer
from tests.helpers import ROOT
from tests.train.helpers import BASE_SIZE, MIXED_SIZES


@pytest.fixture
def tiny_architecture(monkeypatch):
    """Replace the default architecture with one that is small enough to converge in a test."""
    monkeypatch.setitem(ARCHITECTURES, "fcdn56", Architecture(8, (2, 2), 2, 16))
    monkeypatch.setattr(trainer, "VALIDATION_COUNT", 3)


@pytest.fixture(scope="session")
def mixed_size_dataset(synthetic_dataset, tmp_path_factory):
    """Return a dataset directory with a training and a validation frame at each of MIXED_SIZES."""
    directory = tmp_path_factory.mktemp("mixed")
    shutil.copy(synthetic_dataset / "classes.txt", directory)
    for seed, (split, size) in enumerate(itertools.product(["train", "val"], MIXED_SIZES)):
        arrays = StreetScene(seed).render(0, size)
        for subdirectory, array in zip(["images", "masks"], arrays, strict=True):
            (directory / split / subdirectory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(directory / split / subdirectory / f"{seed}.png")
    return directory


@pytest.fixture
def small_weights_path():
    """Return the path of a small network's trained weights, with the base size BASE_SIZE."""
    weights = load_weights(ROOT / "tests/stored/1/weights.safetensors")
    path = Path("small.safetensors")
    replace(weights, metadata=replace(weights.metadata, size=BASE_SIZE)).save(path)
    return path
