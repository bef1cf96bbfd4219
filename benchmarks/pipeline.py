"""Throughput of the video pipeline, of the bare network, and of a sequential OpenCV loop."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import psutil

import fcdn_edge
from fcdn_edge import defaults
from fcdn_edge.backends.base import Backend, measure_latency
from fcdn_edge.backends.pool import BackendPool


class ConstantMaskBackend(Backend):
    """Returns one precomputed mask, which isolates the cost of the rest of the pipeline."""

    name = "none"
    max_concurrency = 2

    def __init__(self, mask):
        self.mask = mask

    def infer(self, image):
        return {"mask": self.mask}


def rescale_video(clip, directory, size, frame_count):
    path = directory / f"{size}.mp4"
    options = (
        f"-vf scale={size} -frames:v {frame_count} -c:v libx264 -preset veryfast -crf 20".split()
    )
    subprocess.run(["ffmpeg", "-v", "error", "-i", clip, *options, path], check=True)
    return path


def measure_opencv_loop(video, output, infer, size, palette):
    """Return the frames per second of a sequential read, resize, infer, blend and write loop."""
    start_time = time.perf_counter()
    capture = cv2.VideoCapture(str(video))
    frame_count = 0
    shape = [int(capture.get(x)) for x in (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)]
    writer = cv2.VideoWriter(str(output), cv2.VideoWriter.fourcc(*"mp4v"), 25, shape)
    while (frame := capture.read()[1]) is not None:
        mask = infer(cv2.cvtColor(cv2.resize(frame, size), cv2.COLOR_BGR2RGB))
        colors = cv2.resize(palette[mask], shape, interpolation=cv2.INTER_NEAREST)
        writer.write(cv2.addWeighted(frame, 0.5, colors, 0.5, 0))
        frame_count += 1
    writer.release()
    return frame_count / (time.perf_counter() - start_time)


def profile_command(directory, *arguments):
    """Run fcdn-run; return its start-up seconds, its summary, and its RSS in MB every 0.5 s."""
    masks = Path(tempfile.mkdtemp(dir=directory))
    memory = []
    first_mask_seconds = None
    start_time = time.perf_counter()
    command_line = [
        Path(sys.executable).with_name("fcdn-run"),
        *arguments,
        "--masks",
        masks,
        "--json",
    ]
    with psutil.Popen(command_line, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            memory.append(process.memory_info().rss / 1e6)
            if first_mask_seconds is None and (masks / "000000.png").exists():
                first_mask_seconds = time.perf_counter() - start_time
                memory = [max(memory)]
            time.sleep(0.5 if first_mask_seconds else 0.01)
        return first_mask_seconds, json.load(process.stdout), [round(x) for x in memory if x]


def measure_pipeline(model, clip, directory):
    from benchmarks import peers
    from benchmarks.stock import export_stock_onnx
    from fcdn_edge.model.resolver import load_weights

    segmenter = fcdn_edge.load(model)
    output = directory / "out.mp4"
    size = segmenter.select_input_size((1280, 720))
    video = rescale_video(clip, directory, "1280x720", 221)
    frame = cv2.resize(next(segmenter.stream(video)).frame, size)
    peer = peers.create_openvino_runner(
        export_stock_onnx(load_weights(model), size), "bf16", [frame]
    )
    with segmenter.backends.acquire_backend(size) as backend:
        yield "bare network, frames/s", 1 / measure_latency(backend, size, 2)
    yield (
        "720p with overlay, frames/s",
        fcdn_edge.segment_video(segmenter, video, output=output).fps,
    )
    yield (
        "plain loop on OpenVINO INT8, frames/s",
        measure_opencv_loop(video, directory / "opencv.mp4", peer, size, segmenter.classes.palette),
    )
    backends = BackendPool(
        segmenter.model, lambda *_: ConstantMaskBackend(segmenter(frame)), ConstantMaskBackend.name
    )
    constant_segmenter = fcdn_edge.Segmenter(segmenter.model, backends)
    for path in (
        video,
        rescale_video(clip, directory, "1920x1080", 150),
        rescale_video(clip, directory, "3840x2160", 50),
    ):
        yield (
            f"no network at {path.stem}, frames/s",
            fcdn_edge.segment_video(constant_segmenter, path, output=output).fps,
        )
    first_mask_seconds, _, memory = profile_command(
        directory, "--model", model, "--video", video, "-o", output
    )
    yield "seconds to the first mask", first_mask_seconds
    yield "peak MB at 720p", max(memory)
    camera = "gst:videotestsrc is-live=true ! video/x-raw,width=1280,height=720,framerate=30/1"
    yield (
        "live delay at 720p, ms",
        profile_command(directory, "--model", model, "--video", camera, "--frames", "120")[1][
            "delay_ms"
        ],
    )


def measure_soak(model, clip, directory):
    """Yield the memory use over 20,000 frames, at a small input size to limit the run time."""
    fcdn_edge.export_model(model, output=directory / "small.onnx", size=(64, 48))
    videos = [rescale_video(clip, directory, "480x270", 200)] * 100
    outputs = "-o", directory / "out.mp4", "--stats", directory / "stats.csv"
    _, summary, memory = profile_command(
        directory, "--model", directory / "small.onnx", "--video", *videos, *outputs
    )
    yield "frames", summary["frames"]
    for decile in (0, 5, 9):
        yield f"MB at {decile}0%", np.median(np.array_split(memory, 10)[decile])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", help="real footage of at least 221 frames")
    parser.add_argument(
        "--soak", action="store_true", help="watch memory over 20,000 frames instead"
    )
    parser.add_argument("--model", default=defaults.MODEL_NAME)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        results = (measure_soak if arguments.soak else measure_pipeline)(
            arguments.model, arguments.clip, Path(directory)
        )
        print(json.dumps({name: round(float(value), 2) for name, value in results}, indent=1))
