"""Tests reading CamVid in each of its layouts."""

import logging
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fcdn_edge import InputError
from fcdn_edge.data.formats import open_dataset
from fcdn_edge.types import CAMVID_CLASSES
from tests.data.helpers import (
    CAMVID_FRAME_NAMES,
    CAMVID_STRIPES,
    create_stripes,
    save_image,
    write_camvid,
)

EXPECTED_LABELS = create_stripes([label for _, _, label in CAMVID_STRIPES], 480, 360)
BLANK_IMAGE = np.zeros((360, 480), np.uint8)


def get_frame_names(dataset):
    return {
        split: [sample.image.stem for sample in samples]
        for split, samples in dataset.splits.items()
    }


@pytest.mark.parametrize("layout", ["segnet", "original", "kaggle", "fastai"])
def test_every_layout_yields_the_standard_split_and_classes(layout, caplog):
    write_camvid(layout)
    with caplog.at_level(logging.INFO, "fcdn_edge"):
        dataset = open_dataset(".")
    assert get_frame_names(dataset) == CAMVID_FRAME_NAMES
    image, labels = dataset.read_pair(dataset.get_split("val")[0])
    assert image.shape == (360, 480, 3)
    assert image[0, 0].tolist() == [200, 90, 10]
    assert (labels == EXPECTED_LABELS).all()
    assert ("regrouping" in caplog.text) == (layout != "segnet")
    assert ("re-split" in caplog.text) == (layout == "kaggle")
    assert "part of CamVid" in caplog.text


def test_a_few_unknown_colors_are_mapped_to_void():
    write_camvid("original")
    path = "CamVid/LabeledApproved_full/Seq05VD_f02610_L.png"
    pixels = np.array(Image.open(path))
    pixels[1, :175] = (1, 2, 3)
    save_image(path, pixels)
    dataset = open_dataset("CamVid")
    _, labels = dataset.read_pair(dataset.get_split("test")[1])
    assert labels[0, 0] == 255


def test_real_camvid_has_the_standard_splits(shared_data):
    dataset = open_dataset(shared_data / "camvid-compact")
    assert dataset.name == "CamVid"
    for split, samples in dataset.splits.items():
        assert {sample.image.parent.name for sample in samples} == {split}


@pytest.mark.parametrize(
    "layout, added_paths",
    [
        ("segnet", ["train/added.png", "trainannot/added.png"]),
        ("segnet", ["train/day2/added.jpg"]),
        ("kaggle", ["val/added.png", "val_labels/added_L.png"]),
        ("fastai", ["images/added.png", "labels/added_P.png"]),
    ],
)
def test_added_frames_are_rejected_by_name(layout, added_paths):
    write_camvid(layout)
    for path in added_paths:
        save_image(f"CamVid/{path}", BLANK_IMAGE)
    with pytest.raises(InputError) as raised:
        open_dataset("CamVid")
    assert all(path in raised.value.reason for path in added_paths)
    assert "add classes.txt" in raised.value.remedy


def test_the_remedy_for_added_frames_yields_a_dataset_that_includes_them():
    write_camvid("segnet")
    for index in range(4):
        save_image(f"CamVid/train/added{index}.png", BLANK_IMAGE)
        save_image(f"CamVid/trainannot/added{index}.png", BLANK_IMAGE)
    with pytest.raises(InputError, match="and 3 more") as raised:
        open_dataset("CamVid")

    class_names = re.search(r"one per line: (.*?)\)", raised.value.remedy)[1].split(", ")
    Path("CamVid/classes.txt").write_text("\n".join(class_names))
    for split in CAMVID_FRAME_NAMES:
        Path("CamVid", split).rename("images")
        Path("CamVid", split).mkdir()
        Path("images").rename(f"CamVid/{split}/images")
        Path("CamVid", f"{split}annot").rename(f"CamVid/{split}/masks")
    dataset = open_dataset("CamVid")
    expected_names = CAMVID_FRAME_NAMES["train"] + [f"added{index}" for index in range(4)]
    assert get_frame_names(dataset) == {**CAMVID_FRAME_NAMES, "train": expected_names}
    assert dataset.classes == CAMVID_CLASSES
    assert (dataset.read_pair(dataset.get_split("val")[0])[1] == EXPECTED_LABELS).all()


def test_images_outside_the_frame_directories_are_skipped_with_a_warning(caplog):
    write_camvid("segnet")
    save_image("CamVid/Scripts/legend.png", BLANK_IMAGE)
    with caplog.at_level(logging.WARNING, "fcdn_edge"):
        assert get_frame_names(open_dataset("CamVid")) == CAMVID_FRAME_NAMES
    assert "legend.png" in caplog.text
