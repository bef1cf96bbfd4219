"""Mean IoU on center crops of labeled frames: stretched, by default, and at the crop's exact shape.

Each frame is cropped to its full width or height. The exact shape has the base size's area.
"""

import argparse
import json
import math

import numpy as np

import fcdn_edge
from fcdn_edge import defaults
from fcdn_edge.data.formats import open_dataset
from fcdn_edge.metrics import score_masks

ASPECT_RATIOS = {"16:9": 16 / 9, "2.4:1": 2.4, "3.3:1": 3.3, "3:4": 3 / 4, "9:16": 9 / 16}


def crop_center(image, aspect_ratio):
    height = min(image.shape[0], round(image.shape[1] / aspect_ratio))
    width = min(image.shape[1], round(image.shape[0] * aspect_ratio))
    top = (image.shape[0] - height) // 2
    left = (image.shape[1] - width) // 2
    return np.ascontiguousarray(image[top : top + height, left : left + width])


def compute_miou(segmenter, pairs):
    predictions = ((labels, segmenter(frame)) for frame, labels in pairs)
    return score_masks(predictions, segmenter.classes.names).miou


def measure_aspect_ratio(model, pairs, aspect_ratio):
    """Return `{mode: {"size": ..., "miou": ...}}` on `pairs` cropped to `aspect_ratio`."""
    crops = [[crop_center(image, aspect_ratio) for image in pair] for pair in pairs]
    crop_size = crops[0][1].shape[::-1]
    with fcdn_edge.load(model) as segmenter:
        base_size = segmenter.size
    exact_height = math.sqrt(math.prod(base_size) / aspect_ratio)
    exact_size = (round(exact_height * aspect_ratio), round(exact_height))
    results = {}
    for mode, size in {"stretched": base_size, "default": None, "exact": exact_size}.items():
        with fcdn_edge.load(model, size=size) as segmenter:
            results[mode] = {
                "size": str(segmenter.select_input_size(crop_size)),
                "miou": round(compute_miou(segmenter, crops), 2),
            }
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default=defaults.MODEL_NAME)
    parser.add_argument("--split", default="val")
    arguments = parser.parse_args()
    dataset = open_dataset(arguments.data)
    pairs = [dataset.read_pair(sample) for sample in dataset.get_split(arguments.split)]
    for name, aspect_ratio in ASPECT_RATIOS.items():
        results = measure_aspect_ratio(arguments.model, pairs, aspect_ratio)
        print(json.dumps({name: results}), flush=True)


if __name__ == "__main__":
    main()
