"""Arrange the BDD100K and Udacity frames of the model card as datasets in one directory."""

import argparse
import shutil
from pathlib import Path

import cv2
import numpy as np

from fcdn_edge.types import IGNORE_INDEX

RIDE_ID_LENGTH = 8  # The first characters of a BDD100K file name identify its ride.
VALIDATION_RIDE_STRIDE = 7
UDACITY_FRAME_STRIDE = 12
ROAD_MARGIN_ROWS = 92  # Of 720. Pixels this far above all of the drivable area are not road.
SEMANTIC_CLASS_LIST = """\
road 128 64 128
sidewalk 244 35 232
building 70 70 70
wall 102 102 156
fence 190 153 153
pole 153 153 153
traffic light 250 170 30
traffic sign 220 220 0
vegetation 107 142 35
terrain 152 251 152
sky 70 130 180
person 220 20 60
rider 255 0 0
car 0 0 142
truck 0 0 70
bus 0 60 100
train 0 80 100
motorcycle 0 0 230
bicycle 119 11 32
void 0 0 0
"""


def copy_file(path, directory):
    """Copy `path` into `directory`, which is created if it is missing."""
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(path, directory)


def convert_drivable_mask(path):
    """Return the labels of a drivable-area mask: 1 is Road, and 0 is any other class.

    Road that is not drivable is unlabeled, so only pixels far above the drivable area get 0.
    """
    is_drivable = cv2.imread(str(path)).any(2).astype(np.uint8)
    labels = np.full(is_drivable.shape, IGNORE_INDEX, np.uint8)
    if is_drivable.any():
        top_row = np.flatnonzero(is_drivable.any(1))[0]
        labels[: max(0, top_row - ROAD_MARGIN_ROWS)] = 0
    labels[cv2.erode(is_drivable, np.ones((5, 5))) > 0] = 1
    return labels


def write_semantic_dataset(source, destination):
    """Write the fully labeled BDD100K frames as a test split, and return their ride ids."""
    paths = sorted(source.glob("images/*/*.jpg"))
    for path in paths:
        copy_file(path, destination / "test/images")
        mask_path = source / "colormaps" / path.parent.name / f"{path.stem}.png"
        copy_file(mask_path, destination / "test/masks")
    (destination / "classes.txt").write_text(SEMANTIC_CLASS_LIST)
    return {path.name[:RIDE_ID_LENGTH] for path in paths}


def write_drivable_dataset(source, destination, excluded_rides, stride):
    """Write the BDD100K frames outside `excluded_rides`, with each ride in one split.

    The train split gets every `stride`th of its frames.
    """
    paths = sorted(source.glob("imgs/*/*.jpg"))
    paths = [path for path in paths if path.name[:RIDE_ID_LENGTH] not in excluded_rides]
    rides = sorted({path.name[:RIDE_ID_LENGTH] for path in paths if path.parent.name == "val"})
    validation_rides = set(rides[::VALIDATION_RIDE_STRIDE])
    split_by_path = {
        path: "val" if path.name[:RIDE_ID_LENGTH] in validation_rides else "train"
        for path in sorted(paths, key=lambda path: path.name)
    }
    training_paths = [path for path, split in split_by_path.items() if split == "train"]
    skipped_paths = set(training_paths) - set(training_paths[::stride])
    for path, split in split_by_path.items():
        if path in skipped_paths:
            continue
        copy_file(path, destination / split / "images")
        mask_path = source / "bitmaps" / path.parent.name / f"{path.stem}_drivable_color.png"
        mask_directory = destination / split / "masks"
        mask_directory.mkdir(exist_ok=True)
        cv2.imwrite(str(mask_directory / f"{path.stem}.png"), convert_drivable_mask(mask_path))
    (destination / "classes.txt").write_text("background\nRoad\n")


def write_udacity_frames(source, destination, stride):
    """Write a sample of the distinct frames, whose names start with their timestamp."""
    path_by_timestamp = {path.name.split("_")[0]: path for path in sorted(source.glob("*.jpg"))}
    for path in list(path_by_timestamp.values())[:: UDACITY_FRAME_STRIDE * stride]:
        copy_file(path, destination)


def main():
    """Write bdd/, bdd-semantic/ and udacity/ in the output directory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drivable", type=Path, help="the directory with imgs/ and bitmaps/")
    parser.add_argument("semantic", type=Path, help="the directory with images/ and colormaps/")
    parser.add_argument("udacity", type=Path, help="the directory of the Udacity frames")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--every", type=int, default=1, help="keep every Nth training frame")
    arguments = parser.parse_args()
    test_rides = write_semantic_dataset(arguments.semantic, arguments.output / "bdd-semantic")
    write_drivable_dataset(
        arguments.drivable, arguments.output / "bdd", test_rides, arguments.every
    )
    write_udacity_frames(arguments.udacity, arguments.output / "udacity", arguments.every)


if __name__ == "__main__":
    main()
