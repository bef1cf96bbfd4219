"""Network streams and HTTP recordings, from servers that the tests run on loopback."""

import functools
import http.server
import json
import re
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from fcdn_edge.video import live_source
from tests.helpers import get_cli_error, require_program, run_cli, start_cli, wait_until
from tests.video.helpers import TEST_PIPELINE, find_free_port, read_stats_rows
from tests.videos import FRAME_COUNT, run_ffmpeg

PASSWORD = "hunter2"
RTSP_SERVER_SCRIPT = f"""
import sys
import gi
gi.require_version("Gst", "1.0")
gi.require_version("GstRtspServer", "1.0")
from gi.repository import GLib, Gst, GstRtspServer

Gst.init(None)
token = GstRtspServer.RTSPToken()
token.set_string("media.factory.role", "user")
auth = GstRtspServer.RTSPAuth()
auth.add_basic(GstRtspServer.RTSPAuth.make_basic("cam", "{PASSWORD}"), token)
permissions = GstRtspServer.RTSPPermissions()
for permission in ("access", "construct"):
    permissions.add_permission_for_role("user", "media.factory." + permission, True)
factory = GstRtspServer.RTSPMediaFactory()
factory.set_launch("( {TEST_PIPELINE},format=I420 "
    "! x264enc tune=zerolatency key-int-max=10 ! rtph264pay name=pay0 )")
factory.set_permissions(permissions)
server = GstRtspServer.RTSPServer()
server.set_address("127.0.0.1")
server.set_service(sys.argv[1])
server.set_auth(auth)
server.get_mount_points().add_factory("/feed", factory)
server.attach(None)
print("ready", flush=True)
GLib.MainLoop().run()
"""


@contextmanager
def serve_rtsp(port):
    """Serve a password-protected test pattern at rtsp://127.0.0.1:`port`/feed."""
    command = [require_program("/usr/bin/python3"), "-c", RTSP_SERVER_SCRIPT, str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            if not server.stdout.readline():
                pytest.skip("GStreamer's RTSP server is not installed")
            yield
        finally:
            server.kill()


@contextmanager
def serve_http(handler):
    """Serve requests with `handler` on a loopback port, and yield the server's base URL."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_rtsp_reconnects_and_never_outputs_its_password(small_model):
    port = find_free_port()
    url = f"rtsp://cam:{PASSWORD}@127.0.0.1:{port}/feed"
    command = ("run", "--model", small_model, "--video")
    with serve_rtsp(port):
        authentication_error = get_cli_error(*command, url.replace(PASSWORD, f"{PASSWORD}x"))
        process = start_cli(*command, url, "--stats", "stats.csv", "-o", "out.mp4", "--json")
        wait_until(lambda: len(read_stats_rows()) > 10)
    disconnect_warning = wait_until(lambda: "lost" in (line := process.stderr.readline()) and line)
    assert "lost the connection to rtsp://127.0.0.1" in disconnect_warning

    previous_row_count = len(read_stats_rows())
    with serve_rtsp(port):
        wait_until(lambda: len(read_stats_rows()) > previous_row_count + 10)
        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 0
    assert json.loads(stdout)["frames"] > 20
    assert "401" in authentication_error
    times = [float(row.split(",")[1]) for row in read_stats_rows()]
    assert times == sorted(set(times))
    assert PASSWORD not in authentication_error + disconnect_warning + stdout + stderr
    assert PASSWORD.encode() not in Path("out.mp4").read_bytes()


@pytest.mark.parametrize(
    "url_template",
    [
        "rtsp://a:{password}@{host}/x",
        "http://{host}/x?pwd={password}",
        "rtsp://{host}/user=a&password={password}",
        "rtsp:/a:{password}@{host}",
    ],
)
def test_the_error_for_an_unreachable_url_omits_its_password(small_model, url_template):
    with socket.socket() as reserved_socket:  # It does not listen, so connections fail.
        reserved_socket.bind(("127.0.0.1", 0))
        port = reserved_socket.getsockname()[1]
        url = url_template.format(host=f"127.0.0.1:{port}", password=PASSWORD)
        assert PASSWORD not in get_cli_error("run", "--model", small_model, "--video", url)


def test_a_stalled_stream_times_out_and_retries_with_exponential_backoff(small_model, monkeypatch):
    monkeypatch.setattr(live_source, "READ_TIMEOUT_SECONDS", 0.5)
    url = f"http://127.0.0.1:{find_free_port()}"
    server_arguments = f"-v quiet -re -f lavfi -i testsrc=s=160x120 -f mpjpeg -listen 1 {url}"
    server_command = [require_program("ffmpeg"), *server_arguments.split()]
    with subprocess.Popen(server_command, stdin=subprocess.DEVNULL) as server:

        def suspend_server_after_first_frame():
            wait_until(Path("stats.csv").exists)
            server.send_signal(signal.SIGSTOP)

        try:
            wait_until(lambda: psutil.Process(server.pid).net_connections())
            threading.Thread(target=suspend_server_after_first_frame).start()
            options = ("--video", url, "--stats", "stats.csv", "--retry-seconds", 4)
            stderr = run_cli("run", "--model", small_model, *options, expected_status=1).stderr
        finally:
            server.kill()
    delays = [float(delay) for delay in re.findall(r"retrying in ([\d.]+) s", stderr)]
    assert delays
    assert delays == [0.25, 0.5, 1, 2, 4][: len(delays)]
    assert "Error: lost the connection to http" in stderr


def test_a_recording_over_http_drops_no_frame(run_video_cli, tmp_path):
    run_ffmpeg("-f lavfi -i testsrc=d=4 -movflags +faststart input.mp4")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with serve_http(handler) as base_url:
        summary = run_video_cli(f"{base_url}/input.mp4")
    assert summary["frames"] == 100
    assert summary["dropped"] == 0


def test_a_download_that_the_server_drops_is_resumed(clip_path, run_video_cli):
    content = clip_path.read_bytes()
    request_offsets = []

    class DroppingHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            offset = int(re.search(r"\d+", self.headers["Range"])[0])
            request_offsets.append(offset)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {offset}-{len(content) - 1}/{len(content)}")
            self.send_header("Content-Length", str(len(content) - offset))
            self.end_headers()
            self.wfile.write(content[offset:] if offset else content[: len(content) // 2])

    with serve_http(DroppingHandler) as base_url:
        summary = run_video_cli(f"{base_url}/input.mp4")
    assert summary["frames"] == FRAME_COUNT
    assert len(content) // 2 in request_offsets
