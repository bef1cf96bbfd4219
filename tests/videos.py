"""Create test recordings with `ffmpeg`, and inspect output videos with `ffprobe`."""

import json
import subprocess

from tests.helpers import require_program

FRAME_COUNT = 20
H264_OPTIONS = "-c:v libx264 -preset ultrafast -qp 4 -pix_fmt yuv420p"
AUDIO_OPTIONS = "-f lavfi -i sine=440:d=0.8"


def run_ffmpeg(arguments, *paths):
    """Run `ffmpeg`, and return its standard output as bytes.

    `arguments` is split at whitespace, after its `{}` placeholders are replaced with `paths`.
    """
    command = [require_program("ffmpeg"), "-v", "error", "-y", *arguments.format(*paths).split()]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def probe_video(path, entries, stream="v"):
    """Return one dict of fields for each stream or frame of the video at `path`.

    Args:
        path: The video file.
        entries: The section and its fields, such as "stream=width,height" or "frame=pts_time".
        stream: The stream specifier: "v" for video or "a" for audio.
    """
    options = f"-v error -count_frames -select_streams {stream} -of json -show_entries {entries}"
    command = [require_program("ffprobe"), *options.split(), f"file:{path}"]
    output = subprocess.run(command, check=True, capture_output=True).stdout
    section_name = entries.partition("=")[0]
    return json.loads(output)[f"{section_name}s"]


def get_frame_times(path):
    """Return the presentation time of each frame of the video at `path`, in seconds."""
    return [float(frame["pts_time"]) for frame in probe_video(path, "frame=pts_time")]
