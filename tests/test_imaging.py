"""Tests listing and reading image files."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from fcdn_edge.errors import InputError
from fcdn_edge.imaging import list_visible_files, read_rgb

RGB = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)


def test_files_are_listed_in_natural_order_without_hidden_entries(tmp_path):
    expected = ["B.png", "a2.png", "a010.png", "a.png", "day9/1.png", "day10/0.png"]
    for name in [*sorted(expected), ".hidden.png", "__MACOSX/a.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "day9/loop").symlink_to(tmp_path)
    expected_paths = [tmp_path / name for name in expected]
    assert list_visible_files(tmp_path, recursive=True) == expected_paths
    assert list_visible_files(tmp_path) == expected_paths[:4]


def test_system_directories_and_symbolic_link_cycles_are_skipped(tmp_path):
    names = ["@eaDir", "$Recycle.Bin", "#recycle", "System Volume Information", "lost+found"]
    for name in [*names, "a", "b"]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.png").touch()
    (tmp_path / "a/Thumbs.db").touch()
    (tmp_path / "a/link").symlink_to(tmp_path / "b")
    (tmp_path / "b/link").symlink_to(tmp_path / "a")
    expected = ["a/0.png", "a/link/0.png", "b/0.png", "b/link/0.png"]
    assert list_visible_files(tmp_path, recursive=True) == [tmp_path / name for name in expected]


@pytest.mark.parametrize("is_color", [False, True])
@pytest.mark.parametrize(
    ("suffix", "dtype", "white_level", "is_ambiguous"),
    [
        ("png", np.uint16, 1023, True),
        ("png", np.uint16, 4095, True),
        ("png", np.uint16, 65535, False),
        ("pnm", np.uint16, 4095, True),
        ("tif", np.uint16, 4095, True),
        ("tif", np.uint16, 16383, True),
        ("tif", np.float32, 1, False),
        ("tif", np.float64, 1, False),
        ("tif", np.float32, 255, True),
    ],
)
def test_high_bit_depths_are_read_at_their_range(
    caplog, is_color, suffix, dtype, white_level, is_ambiguous
):
    expected = RGB if is_color else RGB[..., :1]
    samples = (expected[..., ::-1] / 255 * white_level).astype(dtype)
    cv2.imwrite(f"image.{suffix}", samples)
    assert np.abs(read_rgb(Path(f"image.{suffix}")).astype(int) - expected).max() <= 1
    assert (f"{white_level} as white" in caplog.text) == is_ambiguous


def test_a_declared_range_keeps_a_dark_image_dark(caplog):
    gray = RGB[..., 0] // 8
    samples = np.rint(gray / 255 * 4095).astype(">u2")
    Path("dark.pgm").write_bytes(b"P5 24 16 4095\n" + samples.tobytes())
    Image.fromarray(gray.astype(np.uint16) * 257).save("dark.png")
    assert np.array_equal(read_rgb(Path("dark.pgm"))[..., 0], gray)
    assert np.array_equal(read_rgb(Path("dark.png"))[..., 0], gray)
    assert not caplog.text


def test_samples_above_16_bits_are_rejected():
    Image.fromarray(np.full((4, 4), 100_000, np.int32)).save("depth.tif")
    with pytest.raises(InputError, match="unknown range: its samples reach 100000"):
        read_rgb(Path("depth.tif"))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_applies_at_every_bit_depth(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(RGB).save("8.png", exif=exif)
    Image.fromarray(RGB[..., 0] / np.float32(255)).save("float.tif", exif=exif)
    png = cv2.imencode(".png", RGB[..., ::-1].astype(np.uint16) * 257)[1].tobytes()
    with open("16.png", "wb") as file:
        file.write(png[:33])  # the signature and the IHDR chunk
        PngImagePlugin.putchunk(file, b"eXIf", exif.tobytes()[6:])
        file.write(png[33:])
    expected = np.asarray(ImageOps.exif_transpose(Image.open("8.png")))
    assert np.array_equal(read_rgb(Path("16.png")), expected)
    assert np.array_equal(read_rgb(Path("float.tif"))[..., 0], expected[..., 0])
