"""Helpers that several video test modules share."""

import socket
from pathlib import Path

import numpy as np

from fcdn_edge.video.containers import open_video_file
from fcdn_edge.video.decoding import Decoder
from fcdn_edge.video.frames import Frame
from fcdn_edge.video.results import Result
from tests.videos import run_ffmpeg

TEST_PIPELINE = "videotestsrc is-live=true ! video/x-raw,width=160,height=120,framerate=50/1"


def find_free_port():
    """Return a loopback TCP port that is not in use."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def read_stats_rows():
    """Return the lines of stats.csv after its header, or no lines if it does not exist yet."""
    path = Path("stats.csv")
    return path.read_text().splitlines()[1:] if path.exists() else []


def read_audio(path, sample_rate):
    """Return the audio of the video at `path` as mono float32 samples at `sample_rate`."""
    return np.frombuffer(run_ffmpeg(f"-i {path} -ac 1 -ar {sample_rate} -f f32le -"), np.float32)


def decode_frames(path):
    """Return every `Frame` of the video at `path`."""
    with open_video_file(Path(path)) as container:
        return list(Decoder(container))


def read_ffmpeg_frames(path, filters, shape):
    """Return the video at `path` after `filters`, as an int array of RGB frames of `shape`."""
    pixels = run_ffmpeg(f"-i {path} -vf {filters} -pix_fmt rgb24 -f rawvideo -")
    return np.frombuffer(pixels, np.uint8).reshape(-1, *shape).astype(int)


def create_result(index, time, image=None, mask=None):
    """Return a Result at `time`. By default it is a gray 96x64 frame of class 0."""
    image = np.full((64, 96, 3), 128, np.uint8) if image is None else image
    mask = np.zeros(image.shape[:2], np.uint8) if mask is None else mask
    return Result(Frame(image, time, 0.04), index, {"mask": mask})
