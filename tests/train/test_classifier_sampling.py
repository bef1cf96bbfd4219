"""A classifier's batches: their order, their crops and the memory that they need."""

import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from fcdn_edge.data.classification import LabeledImages
from fcdn_edge.model.classifiers import CLASSIFIERS
from fcdn_edge.model.weights import WeightsMetadata
from fcdn_edge.train import distributed, frames
from fcdn_edge.train.classifier_sampling import ClassifierSampler, crop_windows
from fcdn_edge.train.distributed import TrainingContext
from fcdn_edge.types import Classes, Size
from tests.train.helpers import CPU_CONTEXT


def create_sampler(images, batch_size, names=("a", "b"), context=CPU_CONTEXT, **fields):
    """Return a sampler in which each image's label is its index."""
    fields.setdefault("size", Size(32, 32))
    metadata = WeightsMetadata(CLASSIFIERS["densenet40"], Classes(names), **fields)
    split = LabeledImages(np.arange(len(images)), np.array(images))
    return ClassifierSampler(split, metadata, batch_size, context)


def test_processes_together_use_each_image_once_per_epoch_in_a_new_order():
    images = np.random.default_rng(0).integers(0, 256, (15, 32, 32, 3), np.uint8)
    sampler = create_sampler(images, 3, context=TrainingContext(torch.device("cpu"), 0, 2))
    batches = [sampler.sample_batch((0, rank, step)) for step in range(5) for rank in range(2)]
    first, second = torch.cat([batch.labels for batch in batches]).view(2, 15).tolist()
    assert sorted(first) == sorted(second) == list(range(15))
    assert first != second
    assert all(np.array_equal(batch.windows, images[batch.labels]) for batch in batches)


@pytest.mark.parametrize(
    "names, expected_directions",
    [
        (("upright", "leftover"), {1, -1}),
        (("0", "1"), {1}),
        (("stop", "turn_Left"), {1}),
    ],
)
def test_small_images_are_shifted_by_up_to_4_pixels_and_mirrored(names, expected_directions):
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    padded = np.pad(image, [(4, 4), (4, 4), (0, 0)], "symmetric")
    expected_crops = {
        padded[y : y + 32, x : x + 32][:, ::direction].tobytes(): (x, y, direction)
        for x in range(9)
        for y in range(9)
        for direction in (1, -1)
    }
    crops, _ = crop_windows(create_sampler([image], 100, names).sample_batch((0, 0, 0)))
    assert (crops - crops.round()).abs().max() < 0.01
    geometries = [expected_crops[crop.tobytes()] for crop in crops.round().byte().numpy()]
    columns, rows, directions = map(set, zip(*geometries, strict=True))
    assert columns == rows == set(range(9))
    assert directions == expected_directions


@pytest.mark.parametrize("crop_fraction, expected_ratio", [(None, 2), (0.875, 1)])
def test_large_crops_are_inside_the_image_with_the_aspect_ratio_of_inference(
    crop_fraction, expected_ratio
):
    rows, columns = np.indices((128, 256), np.uint8)
    image = np.dstack([columns, rows, rows])
    sampler = create_sampler([image], 100, size=Size(80, 80), crop_fraction=crop_fraction)
    crops = crop_windows(sampler.sample_batch((0, 0, 0)))[0].numpy()
    widths = np.ptp(crops[:, 0, :, 0], axis=1)
    heights = np.ptp(crops[:, :, 0, 1], axis=1)
    assert np.diff(crops[:, :, 0, 1]).min() > -0.01  # A reflection would reverse the rows.
    assert np.median(widths / heights) == pytest.approx(expected_ratio, rel=0.1)
    areas = widths * heights / (expected_ratio * 128**2)
    assert 0.3 < areas.min() < 0.45 and 0.85 < areas.max() <= 1
    assert crops[..., 0].min() < 10 and crops[..., 0].max() > 245


def test_memory_is_bounded_and_uncached_images_give_the_same_batches(tmp_path, monkeypatch):
    paths = [tmp_path / f"{index}.bmp" for index in range(60)]
    for index, path in enumerate(paths):
        Image.new("RGB", (200, 200), (index, 0, 0)).save(path)
    expected = create_sampler(paths, 60, size=Size(96, 96)).sample_batch((0, 0, 0))
    monkeypatch.setattr(distributed, "CPU_FRAME_CACHE_BYTES", 200_000)
    monkeypatch.setattr(frames, "MAX_READER_THREADS", 1)
    tracemalloc.start()
    sampler = create_sampler(paths, 60, size=Size(96, 96))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 60 * 200 * 200 * 3 / 5
    assert all(map(np.array_equal, sampler.sample_batch((0, 0, 0)), expected))
