"""Decoding of video files: formats, metadata, timestamps and truncation."""

import errno
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import fcdn_edge
from fcdn_edge.video import decoding
from fcdn_edge.video.containers import open_video_file
from tests.videos import (
    AUDIO_OPTIONS,
    FRAME_COUNT,
    H264_OPTIONS,
    get_frame_times,
    probe_video,
    run_ffmpeg,
)


@pytest.mark.parametrize(
    "encoding_options",
    [
        f"{H264_OPTIONS} -f matroska",
        f"{H264_OPTIONS} -f mpegts",
        f"{H264_OPTIONS} -bsf:v h264_metadata=matrix_coefficients=3 -f h264",
        "-c:v mjpeg -q:v 1 -pix_fmt yuvj422p -f avi",
        "-c:v libx265 -x265-params log-level=none:qp=4 -pix_fmt yuv420p10le -f mp4",
        "-c:v libvpx-vp9 -lossless 1 -deadline realtime -pix_fmt yuv444p -f webm",
        f"-vf scale=out_color_matrix=bt709 -colorspace bt709 {H264_OPTIONS} -f mov",
        f"-vf scale=out_range=pc -color_range pc {H264_OPTIONS} -f mp4",
        "-vf scale=out_range=pc:out_color_matrix=bt709 -color_range pc -colorspace bt709 "
        "-c:v ffv1 -pix_fmt yuv422p12le -f matroska",
        "-c:v ffv1 -pix_fmt gbrp16le -f nut",
        f"{AUDIO_OPTIONS} -map 1 -map 0 {H264_OPTIONS} -c:a pcm_s16le -timecode 01:00:00:00 -f mov",
    ],
)
def test_common_formats_match_the_frames_and_masks_of_the_original_images(
    image_directory, segmenter, encoding_options
):
    run_ffmpeg(f"-i {image_directory}/%d.png {encoding_options} recording.dat")
    results = list(segmenter.stream("recording.dat"))
    expected_results = list(segmenter.stream(image_directory))

    times = [result.time for result in results]
    assert times == pytest.approx(np.arange(FRAME_COUNT) / 25, abs=1e-3)
    frames = np.array([result.frame for result in results], int)
    pixel_errors = frames - [result.frame for result in expected_results]
    assert np.abs(pixel_errors).mean() < 2.5
    channel_biases = pixel_errors.mean((0, 1, 2))
    assert np.abs(channel_biases).max() < 1.7
    masks = [result.mask for result in results]
    expected_masks = [result.mask for result in expected_results]
    assert np.equal(masks, expected_masks).mean() > 0.93


@pytest.mark.parametrize("metadata_specifier", ["", ":s:v"])
def test_tags_that_are_not_utf8_are_accepted(clip_path, segmenter, metadata_specifier):
    path = Path("input.mkv")
    run_ffmpeg(f"-i {clip_path} -c copy -metadata{metadata_specifier} title=Stra_e {path}")
    path.write_bytes(path.read_bytes().replace(b"Stra_e", b"Stra\xdfe"))
    assert len(list(segmenter.stream(path))) == FRAME_COUNT


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rotation_metadata_is_applied_as_in_ffmpeg(clip_path, segmenter, degrees):
    cosine = round(np.cos(np.radians(degrees))) << 16
    sine = round(np.sin(np.radians(degrees))) << 16
    matrix_bytes = np.array([cosine, sine, 0, -sine, cosine], ">i4").tobytes()
    content = bytearray(clip_path.read_bytes())
    matrix_offset = content.index(b"tkhd") + 44
    content[matrix_offset : matrix_offset + len(matrix_bytes)] = matrix_bytes
    Path("input.mp4").write_bytes(content)
    run_ffmpeg("-i input.mp4 -frames:v 1 -pix_fmt rgb24 expected.png")
    expected_frame = np.array(Image.open("expected.png"), int)

    result = next(segmenter.stream("input.mp4"))
    assert np.abs(result.frame - expected_frame).mean() < 1
    assert result.source_frame.get_geometry() == (Image.open("expected.png").size, 1)


@pytest.mark.parametrize(
    "timing_options",
    [
        "-r 30000/1001",
        "-vf settb=1/1000,setpts=N*40+gt(N\\,9)*1500+mod(N\\,3)*7 -fps_mode passthrough "
        "-enc_time_base 1/1000",
    ],
)
def test_fractional_and_variable_frame_rates_keep_their_timestamps(
    image_directory, run_video_cli, timing_options
):
    run_ffmpeg(f"-i {image_directory}/%d.png {timing_options} {H264_OPTIONS} input.mp4")
    run_video_cli("input.mp4", "-o", "out.mp4")
    assert get_frame_times("out.mp4") == pytest.approx(get_frame_times("input.mp4"), abs=1e-4)


@pytest.mark.parametrize("timestamp_offset", [0, 5000])
def test_concatenated_segments_keep_their_duration_across_discontinuities_and_size_changes(
    clip_path, run_video_cli, timestamp_offset
):
    options = f"{H264_OPTIONS} -c:a aac -f mpegts"
    first_segment = run_ffmpeg(f"-i {clip_path} {options} -")
    second_segment = run_ffmpeg(
        f"-i {clip_path} -s 160x96 -output_ts_offset {timestamp_offset} {options} -"
    )
    Path("input.ts").write_bytes(first_segment + second_segment)

    run_video_cli("input.ts", "-o", "out.mp4", "--masks", "masks")
    assert get_frame_times("out.mp4") == pytest.approx(np.arange(2 * FRAME_COUNT) / 25, abs=1e-3)
    audio_stream = probe_video("out.mp4", "stream=duration", "a")[0]
    assert float(audio_stream["duration"]) == pytest.approx(1.6, abs=0.12)
    assert Image.open("masks/000019.png").size == (192, 128)
    assert Image.open("masks/000020.png").size == (160, 96)


@pytest.mark.parametrize(
    "muxer_options",
    [
        "-movflags +faststart -f mp4",
        "-movflags +frag_keyframe+empty_moov -f mp4",
        "-f matroska",
        "-live 1 -f matroska",
        "-bsf:v h264_mp4toannexb -f avi",
        "-f mpegts",
    ],
)
def test_a_truncated_recording_yields_its_readable_frames_and_fails(
    clip_path, run_video_cli, segmenter, muxer_options
):
    run_ffmpeg(f"-i {clip_path} -an -c copy {muxer_options} complete")
    assert run_video_cli("complete", "--stats", "stats.csv")["frames"] == FRAME_COUNT
    content = Path("complete").read_bytes()
    Path("partial").write_bytes(content[: len(content) * 6 // 10])
    readable_count = int(probe_video("partial", "stream=nb_read_frames")[0]["nb_read_frames"])

    summary = run_video_cli("partial", "-o", "out.mp4", expected_status=1)
    assert "truncated" in summary["problems"][0]
    assert len(get_frame_times("out.mp4")) == summary["frames"] >= readable_count > 5
    with pytest.raises(fcdn_edge.FcdnError, match="truncated"):
        list(segmenter.stream("partial"))


def test_a_clip_trimmed_without_reencoding_is_not_reported_as_truncated(clip_path, run_video_cli):
    run_ffmpeg(f"-ss 0.3 -i {clip_path} -c copy input.mp4")
    assert run_video_cli("input.mp4")["frames"] == len(get_frame_times("input.mp4"))


class FakeNonblockingContainer:
    """Raises EAGAIN between packets, as a macOS camera does, or always if `is_stalled`."""

    def __init__(self, container, is_stalled):
        self.container = container
        self.is_stalled = is_stalled
        self.packets = container.demux()

    def __getattr__(self, name):
        return getattr(self.container, name)

    def demux(self):
        if not self.is_stalled:
            packet = next(self.packets, None)
            if packet is None:
                return
            yield packet
        raise av.BlockingIOError(errno.EAGAIN, "try again")


@pytest.mark.parametrize("is_stalled", [False, True])
def test_eagain_is_retried_until_the_read_timeout(clip_path, monkeypatch, is_stalled):
    monkeypatch.setattr(decoding, "READ_TIMEOUT_SECONDS", 0.05 if is_stalled else 5)
    with open_video_file(clip_path) as container:
        decoder = decoding.Decoder(FakeNonblockingContainer(container, is_stalled))
        assert len(list(decoder)) == (0 if is_stalled else FRAME_COUNT)
        assert (decoder.read_error is not None) == is_stalled
