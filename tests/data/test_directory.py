"""Tests reading custom datasets."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fcdn_edge import InputError
from fcdn_edge.data.formats import open_dataset
from tests.data.helpers import create_stripes, save_image

PALETTE = np.zeros((256, 3), np.uint8)
PALETTE[[0, 1, 2, 255]] = (0, 0, 0), (200, 0, 0), (0, 90, 250), (255, 255, 255)
LABELS = create_stripes([0, 2, 1, 255], 40, 33)
CLASS_LIST = "ground 0 0 0\ntall crop 200 0 0\nweed 0 90 250\nvoid 255 255 255\n"


def write_custom_dataset(mask=LABELS):
    for number in range(1, 11):
        save_image(f"data/images/frame{number}.jpg", np.zeros((33, 40, 3), np.uint8))
        save_image(f"data/masks/frame{number}.png", mask)
    Path("data/classes.txt").write_text(CLASS_LIST)
    Path("data/images/._frame1.jpg").write_text("macOS resource fork")


def create_palette_image(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())
    return image


MASKS_BY_ENCODING = {
    "index": LABELS,
    "16-bit": LABELS.astype(np.uint16),
    "gray RGB": np.dstack([LABELS] * 3),
    "color": PALETTE[LABELS],
    "RGBA": np.dstack([PALETTE[LABELS], np.full_like(LABELS, 255)]),
    "palette": create_palette_image(LABELS, PALETTE),
    "unlisted palette": create_palette_image(
        LABELS, np.random.default_rng(0).integers(1, 255, (256, 3), np.uint8)
    ),
    "renumbered palette": Image.fromarray(PALETTE[LABELS]).quantize(4),
    "renumbered gray palette": create_palette_image(
        255 - LABELS, np.arange(256, dtype=np.uint8)[::-1].repeat(3)
    ),
}


@pytest.mark.parametrize("encoding", MASKS_BY_ENCODING)
def test_every_mask_encoding_yields_the_same_labels(encoding):
    write_custom_dataset(MASKS_BY_ENCODING[encoding])
    dataset = open_dataset("data")
    assert dataset.classes.names == ("ground", "tall crop", "weed")
    assert [sample.image.stem for sample in dataset.get_split("val")] == ["frame9", "frame10"]
    assert (dataset.read_pair(dataset.get_split("train")[0])[1] == LABELS).all()


@pytest.mark.parametrize(
    "path, content, expected_message",
    [
        ("data/images/extra.png", LABELS, "extra.png has no mask"),
        ("data/masks/extra.png", LABELS, "extra.png has no image"),
        ("data/masks/frame3.png", LABELS[:20], "frame3.png is 40x20"),
        ("data/masks/frame3.png", LABELS | 8, "frame3.png has the value 8"),
        ("data/masks/frame3.png", PALETTE[LABELS] | 1, r"frame3.png has the color \[1, 1, 1\]"),
        ("data/images/frame3.png", LABELS, "same name"),
        ("data/images/frame10.jpg", b"junk", "frame10.jpg is not a readable image"),
    ],
)
def test_invalid_file_is_reported_before_training_starts(path, content, expected_message):
    pytest.importorskip("torch")
    from fcdn_edge import train_model

    write_custom_dataset()
    if isinstance(content, bytes):
        Path(path).write_bytes(content)
    else:
        save_image(path, content)
    with pytest.raises(InputError, match=expected_message):
        train_model("data", "run", size=(32, 32), epochs=1)
    assert not Path("run").exists()


def read_all_labels(class_list, masks):
    for number, mask in enumerate(masks):
        save_image(f"data/images/{number}.png", np.zeros((2, 4, 3), np.uint8))
        save_image(f"data/masks/{number}.png", mask)
    Path("data/classes.txt").write_text(class_list)
    dataset = open_dataset("data")
    samples = dataset.splits["train"] + dataset.splits["val"]
    return [dataset.read_pair(sample)[1][0, ::2].tolist() for sample in samples]


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB"])
@pytest.mark.parametrize(
    "class_list, expected",
    [("ground 0 0 0\nroad 255 255 255", [0, 1]), ("road 255 255 255\nground 0 0 0", [1, 0])],
)
def test_listed_gray_colors_apply_in_every_image_mode(mode, class_list, expected):
    mask = Image.fromarray(create_stripes([0, 255], 4, 2)).convert(mode)
    assert read_all_labels(class_list, [mask]) == [expected]


def test_255_stays_void_in_a_dataset_of_index_masks():
    masks = [create_stripes(values, 4, 2) for values in ([0, 255], [1, 255])]
    assert read_all_labels("ground 0 0 0\nroad 255 255 255", masks) == [[0, 255], [1, 255]]


def test_white_in_a_1_bit_mask_is_not_void():
    mask = Image.fromarray(create_stripes([0, 255], 4, 2)).convert("1")
    assert read_all_labels(CLASS_LIST, [mask]) == [[0, 1]]


def test_two_class_lists_must_agree():
    write_custom_dataset()
    Path("data/classes.csv").write_text(CLASS_LIST)
    assert open_dataset("data").classes.names == ("ground", "tall crop", "weed")
    Path("data/classes.csv").write_text(CLASS_LIST.replace("weed", "shrub"))
    with pytest.raises(InputError, match=r"classes\.csv and classes\.txt in data differ"):
        open_dataset("data")
