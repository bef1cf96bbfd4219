"""The video pipeline's frame rate relative to its unavoidable parts, and its peak memory.

A reference is the bare network's time plus FFmpeg's: decoding alone for statistics, and a transcode
with `-preset ultrafast` for the overlay. All sides run alternately, each in a new process, and
times are means over the rounds. No time includes Python's start-up or the opening of the backend.
"""

import argparse
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from statistics import mean

import av
from tabulate import tabulate

import fcdn_edge
from fcdn_edge import defaults

H264 = "-c:v libx264 -preset veryfast -crf 20 -colorspace bt709"
HEVC = "-c:v libx265 -preset ultrafast -x265-params log-level=none -pix_fmt yuv420p10le"
# The size, the encoder's options, and the number of times that the clip is repeated.
INPUTS = {
    "1080p": ("1920x1080", H264, 8),
    "4k": ("3840x2160", H264, 4),
    "720p": ("1280x720", H264, 8),
    "portrait": ("1080x1920", H264, 8),
    "hevc10": ("1920x1080", HEVC, 8),
}
CLIP_FRAME_COUNT = 30
# The argument of `segment_video` and the option of fcdn-run for each output, and its file name.
OUTPUTS = {"overlay": ("output", "out.mp4"), "stats": ("stats", "stats.csv")}
MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


def run_ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-v", "error", "-y", *map(str, arguments)], check=True)


def create_video(clip, directory, name):
    size, options, repeat_count = INPUTS[name]
    part = directory / "part.mp4"
    path = directory / f"{name}.mp4"
    scale = f"scale={size}:out_color_matrix=bt709,setsar=1"
    run_ffmpeg(
        "-i", clip, "-an", "-vf", scale, "-frames:v", CLIP_FRAME_COUNT, *options.split(), part
    )
    run_ffmpeg("-stream_loop", repeat_count - 1, "-i", part, "-c", "copy", path)
    return path, repeat_count * CLIP_FRAME_COUNT


def run_in_new_process(function, *arguments):
    """Return `function(*arguments)`. This process stays small, as a child inherits its peak RSS."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def measure_seconds(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def measure_network(model, video, call_count=40):
    """Return the seconds per frame, with one or two frames in flight, whichever is faster."""
    segmenter = fcdn_edge.load(model, "cpu")
    result = next(segmenter.stream(video))
    images = [result.source_frame.resize_to_rgb(result.input_size)] * call_count
    seconds = []
    with segmenter.backends.acquire_backend(result.input_size) as backend:
        for worker_count in (1, 2):
            with ThreadPoolExecutor(worker_count) as executor:
                seconds.append(measure_seconds(lambda: list(executor.map(backend.infer, images))))
    return min(seconds) / call_count


def measure_decoding(video):
    """Return the seconds in which PyAV decodes `video`, with frame threads."""
    with av.open(video) as container:
        container.streams.video[0].codec_context.thread_type = "AUTO"
        return measure_seconds(sum, (1 for _ in container.decode(video=0)))


def measure_api(model, video, option, path):
    """Return the seconds of `segment_video`, and this process's peak RSS in bytes."""
    summary = fcdn_edge.segment_video(fcdn_edge.load(model, "cpu"), video, **{option: path})
    return summary.seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAXRSS_BYTES


def measure_command(model, video, option, path):
    """Return the seconds in the summary of fcdn-run, and its peak RSS in bytes."""
    program = Path(sys.executable).with_name("fcdn-run")
    options = ["--model", model, "--backend", "cpu", "--video", video, f"--{option}", path]
    with subprocess.Popen([program, *options, "--json"], stdout=subprocess.PIPE) as process:
        seconds = json.load(process.stdout)["seconds"]
        return seconds, os.wait4(process.pid, 0)[2].ru_maxrss * MAXRSS_BYTES


def measure_round(model, video, frame_count, output_name):
    """Yield each side's name, its seconds for the video, and its peak bytes or None."""
    option, file_name = OUTPUTS[output_name]
    arguments = (model, video, option, video.with_name(file_name))
    yield "fcdn-run", *measure_command(*arguments)
    yield "network", frame_count * run_in_new_process(measure_network, model, video), None
    if output_name == "overlay":
        options = ("-i", video, "-preset", "ultrafast", video.with_name("transcoded.mp4"))
        yield "ffmpeg", measure_seconds(run_ffmpeg, *options), None
    else:
        yield "ffmpeg", run_in_new_process(measure_decoding, video), None
    yield "Python", *run_in_new_process(measure_api, *arguments)


def measure_output(model, video, frame_count, output_name, round_count):
    """Yield a row of the table for the command, and one for the Python API."""
    milliseconds = defaultdict(list)
    peaks = defaultdict(list)
    for _ in range(round_count):
        for side, seconds, peak_bytes in measure_round(model, video, frame_count, output_name):
            milliseconds[side].append(1e3 * seconds / frame_count)
            peaks[side].append(peak_bytes)
    parts = [mean(milliseconds["network"]), mean(milliseconds["ffmpeg"])]
    for side in ("fcdn-run", "Python"):
        frame_ms = mean(milliseconds[side])
        percentage = 100 * sum(parts) / frame_ms
        yield [video.stem, output_name, side, *parts, frame_ms, percentage, max(peaks[side]) / 1e6]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", help=f"real footage of at least {CLIP_FRAME_COUNT} frames")
    parser.add_argument("--model", default=defaults.MODEL_NAME)
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=["1080p", "4k"])
    parser.add_argument("--outputs", nargs="+", choices=OUTPUTS, default=list(OUTPUTS))
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for name in options.inputs:
            video, frame_count = create_video(options.clip, Path(directory), name)
            for output_name in options.outputs:
                rows += measure_output(
                    options.model, video, frame_count, output_name, options.rounds
                )
    headers = ["Input", "Output", "Through", "Network ms", "FFmpeg ms", "Pipeline ms"]
    print(tabulate(rows, [*headers, "% of reference", "Peak MB"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
