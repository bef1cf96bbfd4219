"""Several cameras in one process, from MediaMTX and from GStreamer's test source."""

import csv
import http.client
import itertools
import json
import signal
import socket
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path

import numpy as np
import psutil
import pytest

from fcdn_edge import FcdnError, InputError
from fcdn_edge.backends.base import BatchedBackend
from fcdn_edge.backends.pool import BackendPool
from fcdn_edge.runtime.cameras import segment_cameras, stream_cameras
from fcdn_edge.runtime.segmenter import Segmenter
from fcdn_edge.video.frames import Frame
from fcdn_edge.video.text_sinks import StatsSink
from tests.helpers import get_cli_error, require_program, run_cli, start_cli, wait_until
from tests.video.helpers import TEST_PIPELINE, find_free_port
from tests.video.media_server import PASSWORD, MediaServer
from tests.videos import get_frame_times


def create_gray_camera(level):
    """Return the source of a camera whose pixels all have the value `level`."""
    require_program("gst-launch-1.0")
    properties = f"pattern=solid-color foreground-color={0xFF000000 + level * 0x010101}"
    return f"gst:{TEST_PIPELINE.replace('is-live=true', f'is-live=true {properties}')}"


def read_rows(pattern):
    """Return the rows of all CSV files that match `pattern`, in the order of their names."""
    paths = sorted(Path().glob(pattern))
    return [row for path in paths for row in csv.DictReader(path.read_text().splitlines())]


@pytest.fixture
def refusing_url():
    with socket.socket() as reserved_socket:  # It does not listen, so connections fail.
        reserved_socket.bind(("127.0.0.1", 0))
        yield f"rtsp://cam:{PASSWORD}@127.0.0.1:{reserved_socket.getsockname()[1]}/x"


class FakeBatchedBackend(BatchedBackend):
    """Takes 50 ms per batch, and outputs the class that is an image's brightness over 50."""

    name = "fake"
    batch_size = 3

    def __init__(self):
        self.batch_sizes = []

    def infer_batch(self, images, *_):
        self.batch_sizes.append(len(images))
        time.sleep(0.05)
        return [{"mask": np.round(image[..., 0] / 50).astype(np.uint8)} for image in images]


def create_fake_segmenter(model, backend):
    return Segmenter(model, BackendPool(model, lambda *_, **__: backend, "fake", 3))


def test_the_command_outlives_dead_cameras_and_never_outputs_a_password(small_model):
    server = MediaServer()
    port = find_free_port()
    start_time = time.time()
    with socket.create_server(("127.0.0.1", 0)) as silent_listener, server.serve():
        silent_url = f"rtsp://cam:{PASSWORD}@127.0.0.1:{silent_listener.getsockname()[1]}/x"
        process = start_cli(
            *("run", "--model", small_model, "--json", "--segment-seconds", 1, "--listen", port),
            *("--camera", silent_url, "--camera", f"steady={create_gray_camera(100)}"),
            *("--camera", f"late={server.get_rtsp_url('late')}"),
            *("-o", "out/{camera}.mp4", "--stats", "out/{camera}.csv"),
        )

        def wait_for_rows(name):
            row_count = len(read_rows(f"out/{name}-*.csv"))
            wait_until(lambda: len(read_rows(f"out/{name}-*.csv")) > row_count + 10, 60)

        try:
            for _ in range(2):
                wait_for_rows("steady")
                with server.publish_camera("late", "red"):
                    wait_for_rows("late")
            with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
                connection.request("GET", "/status.json")
                status_text = connection.getresponse().read().decode()
        finally:
            process.send_signal(signal.SIGTERM)
            stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 1
    summary = json.loads(stdout)
    assert summary["problems"] == ["camera camera1: no frame was received"]
    assert "lost the connection to camera late" in stderr
    for name in ("steady", "late"):
        rows = read_rows(f"out/{name}-*.csv")
        frame_count = summary["cameras"][name]["frames"]
        assert [int(row["frame"]) for row in rows] == list(range(frame_count))
        assert {row["source"] for row in rows} == {name}
        wall_times = [datetime.fromisoformat(row["wall_time"]).timestamp() for row in rows]
        assert [start_time, *wall_times] == sorted([start_time, *wall_times])
        video_paths = Path().glob(f"out/{name}-*.mp4")
        assert sum(len(get_frame_times(path)) for path in video_paths) == frame_count
    sources = json.loads(status_text)["sources"]
    has_frame_by_name = {source["name"]: source["index"] is not None for source in sources}
    assert has_frame_by_name == {"camera1": False, "steady": True, "late": True}
    assert PASSWORD not in stdout + stderr + status_text
    for path in Path("out").iterdir():
        assert PASSWORD.encode() not in bytes(path) + path.read_bytes()


def test_results_equal_single_frame_results_and_name_their_camera(segmenter, refusing_url):
    cameras = {"dark": create_gray_camera(50), "dead": refusing_url, "bars": f"gst:{TEST_PIPELINE}"}
    earlier_children = psutil.Process().children()
    results = {"dark": [], "bars": []}
    with closing(stream_cameras(segmenter, cameras, confidence=True)) as stream:
        while min(map(len, results.values())) < 4:
            result = next(stream)
            results[result.source].append(result)
    for name, camera_results in results.items():
        assert [result.index for result in camera_results] == list(range(len(camera_results)))
        for result in camera_results[-2:]:
            assert (result.frame.std() < 2) == (name == "dark")
            expected = segmenter.predict(result.frame, confidence=True)
            assert np.array_equal(result.mask, expected.mask)
            assert np.array_equal(result.confidence, expected.confidence)
    assert psutil.Process().children() == earlier_children


def test_batches_mix_cameras_and_serve_them_all(segmenter, refusing_url):
    backend = FakeBatchedBackend()
    cameras = [*(create_gray_camera(50 * number) for number in range(1, 5)), refusing_url]
    names = []
    with closing(
        stream_cameras(create_fake_segmenter(segmenter.model, backend), cameras)
    ) as stream:
        while len(set(names)) < 4:
            names.append(next(stream).source)
        results = list(itertools.islice(stream, 24))
    assert all(result.source == f"camera{result.mask.max()}" for result in results)
    assert {result.source for result in results} == set(names)
    assert max(backend.batch_sizes) == 3


def test_two_cameras_share_batches_instead_of_alternating(segmenter):
    backend = FakeBatchedBackend()
    cameras = [create_gray_camera(50), create_gray_camera(100)]
    fake_segmenter = create_fake_segmenter(segmenter.model, backend)
    with closing(stream_cameras(fake_segmenter, cameras)) as stream:
        assert any(result.source == "camera1" for result in stream)
        assert any(result.source == "camera2" for result in stream)
        list(itertools.islice(stream, 20))
    assert np.median(backend.batch_sizes[-10:]) == 2


def test_a_blocked_output_makes_only_its_own_camera_drop_frames(segmenter, monkeypatch):
    write_row = StatsSink.write

    def write_after_other_camera(sink, result):
        if result.source == "slow":
            wait_until(lambda: len(read_rows("fast.csv")) == 30, 30)
        write_row(sink, result)

    monkeypatch.setattr(StatsSink, "write", write_after_other_camera)
    cameras = {"slow": create_gray_camera(50), "fast": create_gray_camera(100)}
    summary = segment_cameras(segmenter, cameras, stats="{camera}.csv", frames=30)
    assert not summary.problems
    assert len(read_rows("slow.csv")) == 30
    assert summary.cameras["slow"].dropped > summary.cameras["fast"].dropped


def test_a_failed_camera_frame_or_output_stops_only_that_camera(
    small_model, refusing_url, monkeypatch
):
    convert_frame = Frame.resize_to_rgb

    def convert_or_fail(frame, size):
        if frame.source_name == "invalid":
            raise InputError("unsupported pixel format")
        return convert_frame(frame, size)

    monkeypatch.setattr(Frame, "resize_to_rgb", convert_or_fail)
    if not Path("/dev/full").exists():
        pytest.skip("/dev/full does not exist")
    Path("full.csv").symlink_to("/dev/full")
    options = ["--stats", "{camera}.csv", "--frames", 10, "--retry-seconds", 0.1]
    for name in ("good", "invalid", "full"):
        options += ["--camera", f"{name}={create_gray_camera(50)}"]
    result = run_cli(
        "run", "--model", small_model, *options, "--camera", refusing_url, expected_status=1
    )
    assert len(read_rows("good.csv")) == 10
    error = result.stderr.partition("Error:")[2]
    assert "camera invalid: unsupported pixel format" in error
    assert "camera full: [Errno 28]" in error
    assert "camera camera4: cannot open rtsp://127.0.0.1" in error
    assert "Dropped" in result.stdout and PASSWORD not in result.output


def test_a_backend_failure_ends_the_run_and_finalizes_the_outputs(segmenter):
    class FailingBackend(FakeBatchedBackend):
        def infer_batch(self, images, *_):
            if len(self.batch_sizes) == 3:
                raise FcdnError("the device was lost")
            return super().infer_batch(images)

    failing_segmenter = create_fake_segmenter(segmenter.model, FailingBackend())
    with pytest.raises(FcdnError, match="the device was lost"):
        segment_cameras(failing_segmenter, [create_gray_camera(50)], output="out.mp4")
    assert len(get_frame_times("out.mp4")) == 3


def test_the_stream_raises_once_every_camera_is_given_up(segmenter, refusing_url):
    with pytest.raises(FcdnError, match=r"camera1: cannot open .*camera2: cannot open"):
        next(stream_cameras(segmenter, [refusing_url] * 2, retry_seconds=0))


@pytest.mark.parametrize(
    "arguments, expected_message",
    [
        ("--camera URL", "needs an output"),
        ("--camera URL --camera URL -o a.mp4", "output must contain {camera}"),
        ("--camera URL --camera URL -o URL", "output must contain {camera}"),
        ("--camera URL --stats -", "cannot be standard output"),
        ("--camera a=URL --camera A=URL --show", "two cameras have the name A"),
        ("--camera ../a=URL --show", "the name of camera number 1 is invalid"),
        (f"--camera cam:{PASSWORD}@host/x --show", "camera camera1 is not live"),
        ("--camera URL URL --show", "once before each source"),
        ("--camera URL --demo --show", "--demo cannot be combined"),
        ("--camera a=URL -o {camera}.avi", "not a supported video suffix"),
        ("--camera a=URL --camera b=URL -o {camera}.ts --stats {camera}.ts", "two outputs"),
        ("--camera URL --stats a.csv --retry-seconds 0", "cannot open rtsp://127.0.0.1"),
    ],
)
def test_invalid_usage_is_rejected(small_model, refusing_url, arguments, expected_message):
    arguments = arguments.replace("URL", refusing_url).split()
    error = get_cli_error("run", "--model", small_model, *arguments)
    assert expected_message in error and PASSWORD not in error
    assert not list(Path().iterdir())
