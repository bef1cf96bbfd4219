"""The Jetson's decoder against the CPU's, with software in place of NVIDIA's elements."""

import signal
from contextlib import closing
from fractions import Fraction
from functools import partial
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest

from fcdn_edge.resizing import resize_frame
from fcdn_edge.types import Size
from fcdn_edge.video import gstreamer, jetson_pipeline
from fcdn_edge.video.containers import open_video_file
from fcdn_edge.video.decoding import Decoder
from fcdn_edge.video.frames import Frame
from fcdn_edge.video.jetson_decoder import JetsonDecoder
from fcdn_edge.video.live_source import open_network_stream
from fcdn_edge.video.packet_decoders import CheckedDecoder, PacketDecoder
from tests.video.helpers import find_free_port
from tests.video.test_jetson import install_software_elements, list_pipelines
from tests.video.test_live_source import PASSWORD, serve_rtsp
from tests.videos import run_ffmpeg

X264 = "-c:v libx264 -preset veryfast -pix_fmt yuv420p -g 12"
X265 = "-c:v libx265 -preset ultrafast -pix_fmt yuv420p -g 12 -x265-params log-level=none"


def create_video(path, options=X264, size="96x64", frame_count=40):
    run_ffmpeg(f"-f lavfi -i testsrc2=s={size}:r=25 -frames:v {frame_count} {options} {path}")
    return path


def create_opener(reasons, **arguments):
    """Return an opener of a checked `JetsonDecoder`, which appends its fallbacks to `reasons`."""
    candidates = {JetsonDecoder.name: partial(JetsonDecoder, **arguments)}
    return lambda stream: CheckedDecoder(stream, candidates, reasons.append)


def decode_video(path, open_packet_decoder=PacketDecoder, on_frame=lambda count: None):
    """Return the frames, the times of the audio chunks and the error of the video at `path`."""
    frames = []
    audio_times = []
    with open_video_file(Path(path)) as container:
        decoder = Decoder(container, include_audio=True, open_packet_decoder=open_packet_decoder)
        for item in decoder:
            if isinstance(item, Frame):
                frames.append(item)
                on_frame(len(frames))
            else:
                audio_times.append(item.time)
        return frames, audio_times, decoder.decode_error


def check_against_cpu(path, on_frame=lambda count: None):
    """Assert that the results equal the CPU's. Return the hardware's frame count and fallback."""
    reasons = []
    expected_frames, *expected_details = decode_video(path)
    frames, *details = decode_video(path, create_opener(reasons), on_frame)
    assert expected_frames
    assert details == expected_details
    assert [(frame.time, frame.duration, frame.get_geometry()) for frame in frames] == [
        (frame.time, frame.duration, frame.get_geometry()) for frame in expected_frames
    ]
    for frame, expected in zip(frames, expected_frames, strict=True):
        np.testing.assert_array_equal(frame.to_rgb(), expected.to_rgb())
    assert not list_pipelines()
    frame_count = sum(frame.pixels.decoder_name == JetsonDecoder.name for frame in frames)
    return frame_count, "".join(reasons)


def rotate_video(path, output_path):
    with av.open(path) as source, av.open(output_path, "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        stream.set_display_rotation(90)
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                output.mux(packet)
    return output_path


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("a!b=c.mp4", X264, "96x64"),
        ("padded.mkv", f"{X264} -bf 0", "90x62"),
        ("open-gop.ts", f"{X264} -x264-params open-gop=1", "96x64"),
        ("hevc.mp4", X265, "96x64"),
        ("variable.mp4", f"{X264} -vf setpts=N*N -fps_mode vfr", "96x64"),
        ("full.mp4", f"{X264} -pix_fmt yuvj420p -colorspace bt709", "96x64"),
        ("full-hevc.mkv", f"{X265} -color_range pc -colorspace bt709", "96x64"),
        ("untagged-hd.mp4", X264, "1280x32"),
        ("timing-sei.ts", f"{X264} -maxrate 1M -bufsize 1M -nal-hrd vbr", "96x64"),
        ("raw.h264", f"{X264} -bf 0", "96x64"),
    ],
)
def test_every_frame_equals_the_cpus(monkeypatch, tmp_path, name, options, size):
    log_path = install_software_elements(monkeypatch, tmp_path)
    assert check_against_cpu(create_video(name, options, size)) == (40, "")
    (launch,) = log_path.read_text().splitlines()
    assert name not in launch


@pytest.mark.parametrize(
    "arguments",
    [
        "-i in.mp4 -f lavfi -i sine=d=1.6 -c:v copy out.mp4",
        "-ss 0.3 -i in.mp4 -c copy out.mp4",
        "-i in.mp4 -ss 0.3 -c copy -copyinkf out.ts",
    ],
)
def test_audio_edit_lists_and_a_missing_first_key_frame(monkeypatch, tmp_path, arguments):
    install_software_elements(monkeypatch, tmp_path)
    create_video("in.mp4")
    run_ffmpeg(arguments)
    frame_count, reason = check_against_cpu(arguments.split()[-1])
    assert frame_count > 20
    assert not reason


def test_a_rotated_video_keeps_its_orientation(monkeypatch, tmp_path):
    install_software_elements(monkeypatch, tmp_path)
    assert check_against_cpu(rotate_video(create_video("in.mp4"), "rotated.mp4")) == (40, "")


def test_a_change_of_size_continues_on_the_cpu(monkeypatch, tmp_path):
    install_software_elements(monkeypatch, tmp_path)
    options = f"{X264} -mpegts_flags initial_discontinuity"
    parts = [create_video("a.ts", options), create_video("b.ts", options, "64x48")]
    Path("joined.ts").write_bytes(b"".join(Path(part).read_bytes() for part in parts))
    assert "format changes" in check_against_cpu("joined.ts")[1]


def test_scaled_frames_keep_their_orientation_shape_and_colors(monkeypatch, tmp_path):
    install_software_elements(monkeypatch, tmp_path)
    path = rotate_video(create_video("in.mp4", size="1280x320", frame_count=3), "rotated.mp4")
    geometries = []

    def select_size(*geometry):
        geometries.append(geometry)
        return Size(160, 320)

    frames = decode_video(path, create_opener([], select_size=select_size))[0]
    assert geometries == [((320, 1280), 1)]
    for frame, full_frame in zip(frames, decode_video(path)[0], strict=True):
        assert frame.get_geometry() == ((160, 320), Fraction(1, 2))
        expected = resize_frame(full_frame.to_rgb(), Size(160, 320))
        assert np.median(np.abs(frame.to_rgb() - expected.astype(int))) <= 1


@pytest.mark.parametrize(
    ("name", "options", "expected_reason"),
    [
        ("deep.mp4", f"{X264} -pix_fmt yuv420p10le", "yuv420p10le"),
        ("interlaced.mp4", f"{X264} -flags +ildct", "interlaced"),
        ("reordered.avi", X264, "AVI"),
        ("reordered.h264", X264, "no timestamps"),
        ("old.mp4", "-c:v mpeg4", "mpeg4"),
    ],
)
def test_an_unsupported_format_is_decoded_on_the_cpu(
    monkeypatch, tmp_path, name, options, expected_reason
):
    install_software_elements(monkeypatch, tmp_path)
    frame_count, reason = check_against_cpu(create_video(name, options))
    assert frame_count == 0
    assert expected_reason in reason


@pytest.mark.parametrize(
    ("element", "options"),
    [
        ("nosuchdecoder", X264),
        ("avdec_h264 ! identity error-after=31", X264),
        ("avdec_h264 ! identity eos-after=79", f"{X264} -bf 0"),
        ("avdec_h264 ! identity drop-probability=0.3", X264),
        ("avdec_h264 ! identity error-after=38", f"{X264} -x264-params open-gop=1"),
        ("avdec_h265 ! identity error-after=38", X265),
    ],
)
def test_a_failing_decoder_loses_and_repeats_no_frame(monkeypatch, tmp_path, element, options):
    install_software_elements(monkeypatch, tmp_path, nvv4l2decoder=element)
    assert check_against_cpu(create_video("in.mp4", options, frame_count=80))[1]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_stalled_decoder_loses_no_frame(monkeypatch, tmp_path, signal_number):
    install_software_elements(monkeypatch, tmp_path)

    def interrupt_pipeline(frame_count):
        if frame_count == 20:
            monkeypatch.setattr(jetson_pipeline, "STALL_TIMEOUT_SECONDS", 0.1)
            monkeypatch.setattr(gstreamer, "EOS_TIMEOUT_SECONDS", 0.1)
            (pipeline,) = list_pipelines()
            pipeline.send_signal(signal_number)

    path = create_video("in.mp4", frame_count=100)
    frame_count, reason = check_against_cpu(path, interrupt_pipeline)
    assert 20 <= frame_count < 100
    assert "GStreamer" in reason


def test_a_truncated_file_has_the_cpus_frames_and_error(monkeypatch, tmp_path):
    install_software_elements(monkeypatch, tmp_path)
    path = Path(create_video("in.mp4", f"{X264} -movflags faststart", frame_count=80))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    assert check_against_cpu(path)[0]


def test_rtsp_is_decoded_without_its_url_in_the_pipeline(monkeypatch, tmp_path):
    log_path = install_software_elements(monkeypatch, tmp_path)
    port = find_free_port()
    reasons = []
    with serve_rtsp(port):
        source = open_network_stream(f"rtsp://cam:{PASSWORD}@127.0.0.1:{port}/feed", 0)
        source.open_packet_decoder = create_opener(reasons, is_live=True)
        with closing(source.read()) as frames:
            names = {frame.pixels.decoder_name for frame in islice(frames, 15)}
    assert (names, reasons) == ({JetsonDecoder.name}, [])
    assert PASSWORD not in log_path.read_text()
