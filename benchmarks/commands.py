"""Time each command and its Python entry point, on a usual and on a larger input.

python -m benchmarks.commands CLIP [--cases 'eval-*' ...] [--checkpoint FCDN56.pth]

Each measurement is one new process. All inputs are generated from CLIP, and a case's size is a
frame size, or a number of frames or of two-frame clips. The datasets repeat one frame with five
polygons, and have a val split of 20 frames. The command runs first, so it fills any cache that the
default model's kernels do not cover, such as that of TensorRT engines.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from tabulate import tabulate

VALIDATION_COUNT = 20
CLASS_NAMES = ["road", "sky", "car", "building", "sidewalk"]
# A child's peak memory includes its parent's, so a small process starts each measured one.
LAUNCHER = """
import os, resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
wall_seconds = time.perf_counter() - start_time
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
cpu_seconds = usage.ru_utime + usage.ru_stime
print(f"{wall_seconds:.2f} / {cpu_seconds:.2f} / {usage.ru_maxrss * 1024 / 1e6:.0f}")
"""


def run_ffmpeg(clip, options, path):
    command = ["ffmpeg", "-v", "error", "-stream_loop", "-1", "-i", clip, *options.split(), path]
    subprocess.run(command, check=True)
    return path


def create_clip(clip, directory, frame_count):
    return run_ffmpeg(clip, f"-an -c copy -frames:v {frame_count}", directory / "clip.mp4")


def create_image(clip, directory, size):
    return run_ffmpeg(clip, f"-frames:v 1 -s {size}", directory / "image.jpg")


def create_archive(clip, directory, clip_count):
    first_path = run_ffmpeg(clip, "-an -frames:v 2 -preset veryfast", directory / "0.mp4")
    for index in range(1, clip_count):
        os.link(first_path, first_path.with_stem(str(index)))
    return directory


def create_dataset(format_name, clip, directory, frame_count=100, size="640x360"):
    """Write a dataset in one of the formats of `describe_frames`, and return its directory."""
    image_path = create_image(clip, directory, size).rename(directory / ".image.jpg")
    width, height = map(int, size.split("x"))
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    polygons = [(np.add(circle, (x, 3)) / 6 * (width, height)).round(1) for x in range(1, 6)]
    mask = np.zeros((height, width), np.uint8)
    for label, polygon in enumerate(polygons):
        cv2.fillPoly(mask, [polygon.astype(np.int32)], label)
    contents = {"classes.txt": "\n".join(CLASS_NAMES)} if format_name in ("masks", "yolo") else {}
    for split, count in {"train": frame_count - VALIDATION_COUNT, "val": VALIDATION_COUNT}.items():
        (directory / split / "images").mkdir(parents=True)
        stems = [f"{split}{index}" for index in range(count)]
        suffix = "_leftImg8bit.jpg" if format_name == "cityscapes" else ".jpg"
        for stem in stems:
            os.link(image_path, directory / split / "images" / (stem + suffix))
        files = describe_frames(format_name, stems, polygons, mask)
        contents |= {f"{split}/{name}": content for name, content in files.items()}
    for name, content in contents.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def describe_frames(format_name, stems, polygons, mask):
    """Return the annotation files of the frames `stems`, as their content by relative path."""
    height, width = mask.shape
    objects = [(name, points.tolist()) for name, points in zip(CLASS_NAMES, polygons, strict=True)]
    fractions = [(polygon / (width, height)).round(5) for polygon in polygons]
    match format_name:
        case "masks":
            content = cv2.imencode(".png", mask)[1].tobytes()
            return {f"masks/{stem}.png": content for stem in stems}
        case "yolo":
            rows = [" ".join(map(str, [label, *x.flat])) for label, x in enumerate(fractions)]
            return {f"labels/{stem}.txt": "\n".join(rows) for stem in stems}
        case "cityscapes":
            items = [{"label": name, "polygon": points} for name, points in objects]
            content = json.dumps({"imgWidth": width, "imgHeight": height, "objects": items})
            return {f"{stem}_gtFine_polygons.json": content for stem in stems}
        case "labelme":
            items = [{"label": name, "points": points} for name, points in objects]
            content = json.dumps({"shapes": items, "imagePath": ""})
            return {f"images/{stem}.json": content for stem in stems}
        case "coco":
            segmentations = [[polygon.ravel().tolist()] for polygon in polygons]
            content = {
                "categories": [{"id": i, "name": name} for i, name in enumerate(CLASS_NAMES)],
                "images": [{"id": stem, "file_name": f"{stem}.jpg"} for stem in stems],
                "annotations": [
                    {"image_id": stem, "category_id": label, "segmentation": segmentation}
                    for stem in stems
                    for label, segmentation in enumerate(segmentations)
                ],
            }
            return {"instances.json": json.dumps(content)}
        case "cvat":
            shapes = "".join(
                f'<polygon label="{name}" points="{";".join(f"{x},{y}" for x, y in points)}"/>'
                for name, points in objects
            )
            images = "".join(f'<image name="{stem}.jpg">{shapes}</image>' for stem in stems)
            return {"labels.xml": f"<annotations><version>1.1</version>{images}</annotations>"}
        case "label-studio":
            size = {"original_width": width, "original_height": height}
            results = [
                {**size, "value": {"polygonlabels": [name], "points": (100 * x).round(3).tolist()}}
                for name, x in zip(CLASS_NAMES, fractions, strict=True)
            ]
            task = {"annotations": [{"result": results}]}
            return {"tasks.json": json.dumps([{"data": {"a": f"{x}.jpg"}, **task} for x in stems])}


class Case(NamedTuple):
    """A command line and the equivalent Python expression. Either may be empty.

    In both, `{0}` is `create_input(clip, directory, size)` for each of `sizes`, or else the size.
    """

    command: str
    python: str
    sizes: tuple
    create_input: Callable | None = None


def list_cases(checkpoint):
    evaluation = ("fcdn-eval --data {0}", "evaluate(load(), {0!r})")
    cases = {
        "help": Case("fcdn-{0} --help", "", ("run", "train")),
        "doctor": Case("fcdn-doctor", "", ("",)),
        "bench": Case("fcdn-bench {0} --backend cpu", "", ("fcdn-lite",)),
        "image": Case(
            "fcdn-run --video {0} -o out.jpg",
            "segment_video(load(), {0!r}, output='out.jpg')",
            ("640x360", "3840x2160"),
            create_image,
        ),
        "probabilities": Case(
            "",
            "load().predict(cv2.imread({0!r}), probabilities=True)",
            ("640x360", "3840x2160"),
            create_image,
        ),
        "archive": Case(
            "fcdn-run --video {0} --output-dir out",
            "segment_archive({0!r}, 'out')",
            (5, 50),
            create_archive,
        ),
        "export": Case("fcdn-export {0} --int8", "export_model({0!r})", ("fcdn-lite", "fcdn67")),
        "export-calib": Case(
            "fcdn-export --int8 --calib {0}", "export_model(calib={0!r})", (200, 2000), create_clip
        ),
        "export-data": Case(
            "fcdn-export --int8 --data {0} --max-drop 100 --max-class-drop 100",
            "export_model(data={0!r}, max_drop=100, max_class_drop=100)",
            (2000,),
            partial(create_dataset, "masks"),
        ),
        "eval-large-masks": Case(
            *evaluation,
            ("1280x720", "3840x2160"),
            lambda clip, directory, size: create_dataset("masks", clip, directory, size=size),
        ),
    }
    if checkpoint:
        cases["export-checkpoint"] = Case(
            f"fcdn-export {shlex.quote(checkpoint)} --int8 --calib {{0}}", "", (200,), create_clip
        )
    for name, (option, argument) in {
        "stats": ("", ""),
        "confidence": ("--confidence", "confidence=True"),
        "smooth": ("--smooth", "smooth=True"),
        "geometry": ("--geometry out.jsonl", "geometry='out.jsonl'"),
    }.items():
        cases[f"run-{name}"] = Case(
            f"fcdn-run --video {{0}} --stats out.csv {option}",
            f"segment_video(load(), {{0!r}}, stats='out.csv', {argument})",
            (10, 100),
            create_clip,
        )
    for name in ("masks", "coco", "cvat", "yolo", "labelme", "label-studio"):
        cases[f"eval-{name}"] = Case(*evaluation, (2000, 20_000), partial(create_dataset, name))
    cases["eval-cityscapes"] = Case(
        "fcdn-eval --data {0} --class-map cityscapes",
        "evaluate(load(), {0!r}, class_map='cityscapes')",
        (2000, 20_000),
        partial(create_dataset, "cityscapes"),
    )
    return cases


def measure_process(arguments):
    """Run `arguments` in an empty directory. Return "wall s / CPU s / peak MB" as text."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-S", "-c", LAUNCHER, *arguments]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stderr)
    return process.stdout.strip()


def measure_case(case, source):
    """Return the table cells of the command and of the Python expression, run on `source`."""
    cells = ["", ""]
    if case.command:
        program, *options = shlex.split(case.command.format(shlex.quote(source)))
        cells[0] = measure_process([Path(sys.executable).with_name(program), *options])
    if case.python:
        code = f"import cv2, fcdn_edge; from fcdn_edge import load; fcdn_edge.{case.python}"
        cells[1] = measure_process([sys.executable, "-c", code.format(source)])
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=os.path.abspath, help="a video of a street")
    parser.add_argument("--cases", nargs="+", default=["*"], help="glob patterns of case names")
    parser.add_argument("--checkpoint", type=os.path.abspath, help="PyTorch weights to export")
    arguments = parser.parse_args()
    measure_process([sys.executable, "-c", "import fcdn_edge; fcdn_edge.load().backend"])
    rows = []
    for name, case in list_cases(arguments.checkpoint).items():
        if not any(fnmatch(name, pattern) for pattern in arguments.cases):
            continue
        for size in case.sizes:
            with tempfile.TemporaryDirectory() as directory:
                source = size
                if case.create_input:
                    source = case.create_input(arguments.clip, Path(directory), size)
                rows.append([name, size, *measure_case(case, str(source))])
            print(*rows[-1], sep=" | ", file=sys.stderr)
    unit = "wall s / CPU s / peak MB"
    print(tabulate(rows, ["Case", "Input", f"Command: {unit}", f"Python: {unit}"], "github"))


if __name__ == "__main__":
    main()
