"""Classify the frames of a source, and write their top classes as CSV."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path

from fcdn_edge.errors import InputError
from fcdn_edge.imaging import is_image
from fcdn_edge.runtime.classifier import Classifier
from fcdn_edge.runtime.codecs import CodecMode
from fcdn_edge.runtime.outputs import lock_outputs
from fcdn_edge.runtime.pipeline import Pipeline, RunSummary
from fcdn_edge.utils.files import STDOUT_PATH, check_outputs, check_replaceable
from fcdn_edge.video.classifications import FrameClassification, TopClassesWriter
from fcdn_edge.video.frames import Source
from fcdn_edge.video.provenance import is_top_classes_file


class ClassificationPipeline(Pipeline):
    """Writes the `class_count` most probable classes of each frame of `source` to `output`.

    `segment_video` describes `overwrite` and `decoder`.

    Raises:
        InputError: `output` is invalid, or would replace another file.
    """

    def __init__(
        self,
        classifier: Classifier,
        source: Source,
        output: Path,
        class_count: int,
        overwrite: bool,
        decoder: CodecMode,
    ) -> None:
        super().__init__(classifier, source, [output])
        check_outputs([output], source.files, allow_stdout=True)
        if output.suffix.lower() not in ("", ".csv"):
            raise InputError(f"a classifier's output must be a .csv file or -, got {output}")
        if not overwrite and output != STDOUT_PATH:
            check_replaceable(output, is_top_classes_file, "a classifier's output from fcdn-run")
        is_enabled_by_column = {
            "exit": classifier.exit_count > 1,
            "wall_time": source.is_live,
            "source_file": source.is_joined or any(map(is_image, source.files)),
        }
        columns = [name for name, is_enabled in is_enabled_by_column.items() if is_enabled]
        self._writer = TopClassesWriter(output, class_count, columns)
        self._classifier = classifier
        self._decoder_mode = decoder

    def run(self, max_frames: int | None, stride: int) -> RunSummary:
        """Classify one in `stride` frames until the source ends, `max_frames` or Ctrl-C.

        Raises:
            InputError: Another run is writing the output.
        """
        results = self._classifier.classify_source(
            self._source, self._timer, self._decoder_mode, stride
        )
        with self.stop_on_interrupt(), lock_outputs(self._output_paths), closing(self._writer):
            self._write_items(results, self._write_result, max_frames, stride, "Classifying")
        return self.create_summary()

    def _write_result(self, result: FrameClassification) -> None:
        with self._timer.measure_stage("write"):
            self._writer.write(result)
