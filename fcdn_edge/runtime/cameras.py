"""Segment several live sources with one model, into separate outputs or one stream of results."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fcdn_edge.errors import FcdnError, InputError
from fcdn_edge.runtime.camera_scheduler import CameraScheduler, CameraSlot, create_thread
from fcdn_edge.runtime.codecs import CodecMode
from fcdn_edge.runtime.outputs import OutputOptions, create_output_paths
from fcdn_edge.runtime.pipeline import RunSummary
from fcdn_edge.runtime.segmenter import Segmenter
from fcdn_edge.runtime.video_pipeline import VideoPipeline
from fcdn_edge.utils.files import STDOUT_PATH, PathLike, check_outputs
from fcdn_edge.video.camera import CameraSources, create_cameras
from fcdn_edge.video.overlay import OverlayRenderer
from fcdn_edge.video.postprocessor import Postprocessor
from fcdn_edge.video.results import Result
from fcdn_edge.video.viewer import SourceView, Viewer

NAME_PLACEHOLDER = "{camera}"


@dataclass(frozen=True)
class CamerasSummary:
    """The result of `segment_cameras`.

    Attributes:
        cameras: The summary of each camera, by name.
        problems: One message for each camera that failed or never delivered a frame.
    """

    cameras: dict[str, RunSummary]
    problems: list[str]


def stream_cameras(
    segmenter: Segmenter,
    cameras: CameraSources,
    *,
    retry_seconds: float | None = None,
    decoder: CodecMode = "auto",
    confidence: bool = False,
    smooth: bool = False,
) -> Generator[Result]:
    """Yield the results of all `cameras` as they are computed. Closing it releases the cameras.

    `result.source` is the camera's name, and `result.wall_time` the time at which the frame
    arrived. `segment_cameras` describes `cameras` and `retry_seconds`, and `Segmenter.stream` the
    other arguments.

    Raises:
        InputError: An argument is invalid.
        FcdnError: The backend failed, or every camera has failed.
    """
    segmenter.require_task("segment")
    slots = [CameraSlot(camera) for camera in create_cameras(cameras, retry_seconds)]
    postprocessors = [Postprocessor(smooth, confidence) for _ in slots]

    def are_all_finished() -> bool:
        return all(slot.is_finished for slot in slots)

    with CameraScheduler(segmenter, slots, decoder, confidence or smooth) as scheduler:
        while not are_all_finished():
            scheduler.wait_until(lambda: any(slot.results for slot in slots) or are_all_finished())
            for slot, postprocessor in zip(slots, postprocessors, strict=True):
                if result := scheduler.take_result(slot):
                    yield postprocessor.process_result(result)
    raise FcdnError("; ".join(_describe_problem(slot) for slot in slots))


def segment_cameras(
    segmenter: Segmenter,
    cameras: CameraSources,
    *,
    output: PathLike | None = None,
    masks: PathLike | None = None,
    stats: PathLike | None = None,
    geometry: PathLike | None = None,
    show: str | None = None,
    stride: int = 1,
    frames: int | None = None,
    retry_seconds: float | None = None,
    decoder: CodecMode = "auto",
    **options: Any,
) -> CamerasSummary:
    """Segment `cameras` until each has failed or has done `frames` frames, or Ctrl-C is pressed.

    In `output`, `masks`, `stats`, `geometry` and `ignore_mask`, "{camera}" stands for a camera's
    name. An output must contain it, unless there is only one camera.

    Args:
        segmenter: The model to run. Its batch size is the maximum number of cameras per launch.
        cameras: Live sources by name, or a list, which is named "camera1", "camera2" and so on.
        retry_seconds: How long a camera may deliver no frame before it is given up, by default
            indefinitely.
        options: The other keywords of `segment_video`, which also describes the remaining ones.

    Returns:
        The summary. A camera or an output that failed is reported in its `problems`.

    Raises:
        InputError: An argument is invalid, or no camera could start.
        FcdnError: The backend failed.
    """
    segmenter.require_task("segment")
    if frames is not None and frames < 1:
        raise InputError(f"frames must be at least 1, got {frames}")
    slots = [CameraSlot(camera) for camera in create_cameras(cameras, retry_seconds)]
    templates = {"output": output, "masks": masks, "stats": stats, "geometry": geometry}
    _check_templates(templates, [slot.camera.name for slot in slots])
    shared_options = OutputOptions(**options)
    scheduler = CameraScheduler(segmenter, slots, decoder, shared_options.needs_confidence, stride)
    pipelines = []
    views = []
    for slot in slots:
        name = slot.camera.name
        paths = create_output_paths(*(_expand_template(path, name) for path in templates.values()))
        ignore_mask = _expand_template(shared_options.ignore_mask, name)
        camera_options = replace(shared_options, ignore_mask=ignore_mask, wall_time=True)
        pipeline = VideoPipeline(segmenter, slot.camera, paths, camera_options, timer=slot.timer)
        pipelines.append(pipeline)
        if show:
            views.append(SourceView(name, pipeline.get_status))
            pipeline.add_sink(views[-1])
    with ExitStack() as stack:
        if show:
            renderer = OverlayRenderer(segmenter.classes, shared_options.classes)
            stack.enter_context(closing(Viewer(show, renderer, views)))
        _run_pipelines(scheduler, slots, pipelines, frames)
    return _create_summary(slots, pipelines)


def _expand_template(template: PathLike | None, name: str) -> str | None:
    return None if template is None else os.fspath(template).replace(NAME_PLACEHOLDER, name)


def _check_templates(templates: dict[str, PathLike | None], names: Sequence[str]) -> None:
    """Raise InputError unless each camera's outputs differ from those of the other cameras."""
    file_paths: list[Path] = []
    for parameter_name, template in templates.items():
        if template is None:
            continue
        if len(names) > 1 and NAME_PLACEHOLDER not in os.fspath(template):
            raise InputError(
                f"{parameter_name} must contain {NAME_PLACEHOLDER}, which stands for each "
                "camera's name"
            )
        for name in names:
            paths = create_output_paths(**{parameter_name: _expand_template(template, name)})
            file_paths += paths._replace(masks=None).list_local_paths()
    if STDOUT_PATH in file_paths:
        raise InputError("a camera's output cannot be standard output (-)", remedy="pass a path")
    check_outputs(file_paths, [])


def _run_pipelines(
    scheduler: CameraScheduler,
    slots: Sequence[CameraSlot],
    pipelines: Sequence[VideoPipeline],
    max_frames: int | None,
) -> None:
    """Write each camera's outputs on its own thread, until all have ended or Ctrl-C is pressed."""
    ended_slots: set[CameraSlot] = set()

    def run_pipeline(slot: CameraSlot, pipeline: VideoPipeline) -> None:
        try:
            pipeline.run(max_frames, show_progress=False, results=scheduler.iterate_results(slot))
        except (FcdnError, OSError) as error:
            scheduler.stop_camera(slot, error)
        except Exception as error:
            scheduler.abort_run(error)
        finally:
            ended_slots.add(slot)
            scheduler.stop_camera(slot)

    with ExitStack() as threads, suppress(KeyboardInterrupt), scheduler:
        for slot, pipeline in zip(slots, pipelines, strict=True):
            thread = create_thread(run_pipeline, slot, pipeline)
            thread.start()
            threads.callback(thread.join)
        scheduler.wait_until(lambda: len(ended_slots) == len(slots))


def _describe_problem(slot: CameraSlot) -> str:
    return f"camera {slot.camera.name}: {slot.error or 'no frame was received'}"


def _create_summary(
    slots: Sequence[CameraSlot], pipelines: Sequence[VideoPipeline]
) -> CamerasSummary:
    problems = []
    for slot in slots:
        if slot.error or not slot.frame_count:
            problems.append(_describe_problem(slot))
            slot.camera.problems.append(problems[-1])
    summaries = {
        slot.camera.name: pipeline.create_summary()
        for slot, pipeline in zip(slots, pipelines, strict=True)
    }
    has_frames = any(summary.frames for summary in summaries.values())
    if not has_frames and all(isinstance(slot.error, InputError) for slot in slots):
        raise InputError("\n".join(problems))
    return CamerasSummary(summaries, problems)
