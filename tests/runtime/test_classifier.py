"""Tests the Classifier, and fcdn-eval and fcdn-run with a classifier."""

import csv
import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import fcdn_edge
from fcdn_edge import FcdnError, InputError
from fcdn_edge.cli import evaluate as evaluate_command
from fcdn_edge.data.classification import ClassificationDataset, LabeledImages
from fcdn_edge.runtime.outputs import lock_outputs
from fcdn_edge.types import Classes
from fcdn_edge.video.array_source import ArraySource
from fcdn_edge.video.classifications import TopClassesWriter
from tests.helpers import get_cli_error, run_cli, run_cli_json
from tests.runtime.classifiers import IMAGE_COUNT, compute_softmax, write_case, write_images
from tests.videos import FRAME_COUNT, get_frame_times

RUN = "run", "--model", "model.onnx", "--video"


@pytest.fixture(autouse=True)
def case(isolate_working_directory):
    return write_case()


def read_rows(path):
    return list(csv.DictReader(io.StringIO(Path(path).read_text())))


def test_an_image_gets_the_logits_and_top_classes_of_its_exit(case):
    with fcdn_edge.load("model.onnx") as classifier:
        assert isinstance(classifier, fcdn_edge.Classifier)
        assert (classifier.backend, classifier.precision) == ("onnxruntime", "fp32")
        assert (classifier.size, classifier.classes.names) == ((32, 32), case.names)
        results = classifier(case.images)
        result = classifier(case.images[3])
        assert classifier([]) == []
    assert [x.exit_index for x in results] == case.exits.tolist()
    np.testing.assert_allclose([x.logits for x in results], case.logits, atol=1e-4)
    probabilities = compute_softmax(case.logits[3])
    np.testing.assert_allclose(result.probabilities, probabilities, atol=1e-4)
    assert result.get_top_classes(2) == [
        (case.names[index], pytest.approx(probabilities[index], abs=1e-4), index)
        for index in np.argsort(-probabilities)[:2]
    ]
    assert result.top_class == result.get_top_classes()[0]
    assert len(result.get_top_classes(1000)) == len(case.names)
    with pytest.raises(InputError, match="count"):
        result.get_top_classes(-1)
    with pytest.raises(FcdnError, match="closed"):
        classifier(case.images[0])


def test_weights_run_in_fp32_with_only_their_last_exit(case):
    with fcdn_edge.load("weights.safetensors", task="classify") as classifier:
        assert (classifier.precision, classifier.exit_count) == ("fp32", 1)
        logits = [result.logits for result in classifier(list(case.images))]
    np.testing.assert_allclose(logits, case.last_logits, atol=1e-4)


def test_invalid_images_are_rejected(case):
    cuda_tensor = SimpleNamespace(__dlpack_device__=lambda: (2, 0))
    with fcdn_edge.load("model.onnx") as classifier:
        for image in (case.images[0] / 255, case.images[0, ..., 0], case.images[:, :0], "a.png"):
            with pytest.raises(InputError, match="uint8 RGB"):
                classifier(image)
        with pytest.raises(InputError, match="host memory"):
            classifier(cuda_tensor)
        with pytest.raises(InputError, match="pixel_aspect_ratio"):
            classifier(case.images[0], pixel_aspect_ratio=0)


@pytest.mark.parametrize("is_live", [False, True])
def test_a_stream_classifies_every_nth_frame(case, is_live):
    source = ArraySource(case.images)
    source.is_live = is_live
    with fcdn_edge.load("model.onnx") as classifier:
        results = list(classifier.stream(source, stride=5))
    assert [result.index for result in results] == list(range(0, IMAGE_COUNT, 5))
    assert np.array_equal([result.frame for result in results], case.images[::5])
    np.testing.assert_allclose([result.logits for result in results], case.logits[::5], atol=1e-4)


def test_a_stream_reports_a_damaged_image_after_the_readable_ones(case):
    write_images(case.images[:3], ["images"] * 3)
    Path("images/1.png").write_bytes(Path("images/1.png").read_bytes()[:2000])
    sources = []
    with fcdn_edge.load("model.onnx") as classifier, pytest.raises(FcdnError, match=r"1\.png"):
        sources.extend(Path(result.source).name for result in classifier.stream("images"))
    assert sources == ["0.png", "2.png"]


def test_segmentation_functions_refuse_a_classifier(clip_path):
    with fcdn_edge.load("model.onnx") as classifier:
        for call in (
            lambda: fcdn_edge.load("model.onnx", task="segment"),
            lambda: fcdn_edge.Segmenter(classifier.model, classifier.backends),
            lambda: fcdn_edge.segment_video(classifier, clip_path, stats="a.csv"),
            lambda: fcdn_edge.segment_cameras(classifier, [], stats="a.csv"),
            lambda: next(fcdn_edge.stream_cameras(classifier, [])),
            lambda: fcdn_edge.segment_archive(clip_path, "results", model="weights.safetensors"),
        ):
            with pytest.raises(InputError, match="is a classifier, and this needs a segmentation"):
                call()


def test_eval_matches_a_subset_of_the_classes_by_name(case, monkeypatch):
    predictions = case.logits.argmax(1)
    labels = np.where(np.arange(IMAGE_COUNT) % 4, predictions, case.logits.argmin(1))
    assert len(set(labels)) < len(case.names)
    write_images(case.images, [f"data/test/{case.names[label].upper()}" for label in labels])
    arguments = "eval", "model.onnx", "--data", "data", "--split", "test"
    scores = run_cli_json(*arguments)
    assert (scores["top1"], scores["top5"], scores["images"]) == (75, 75, IMAGE_COUNT)
    assert scores["exit_shares"] == [np.mean(case.exits == index) for index in range(3)]
    confusion = np.zeros((len(case.names),) * 2, int)
    np.add.at(confusion, (labels, predictions), 1)
    assert scores["confusion"] == confusion.tolist()

    monkeypatch.setattr(evaluate_command, "_MAX_MATRIX_CLASSES", len(case.names))
    rows = [line.split() for line in run_cli(*arguments).stdout.splitlines()]
    assert [list(map(int, row[1:-1])) for row in rows[1:][: len(confusion)]] == confusion.tolist()
    assert ["Top-1", "75.00"] in rows
    monkeypatch.setattr(evaluate_command, "_MAX_MATRIX_CLASSES", 2)
    rows = [line.split() for line in run_cli(*arguments).stdout.splitlines()]
    np.fill_diagonal(confusion, 0)
    label, prediction = np.unravel_index(confusion.argmax(), confusion.shape)
    first_row = rows[rows.index(["Most", "frequent", "confusions", "Images"]) + 1]
    assert first_row == [case.names[label], "as", case.names[prediction], str(confusion.max())]


def test_eval_refuses_unknown_classes_and_segmentation_options(case):
    write_images(case.images[:2], ["data/val/fog", f"data/val/{case.names[0]}"])
    arguments = "eval", "weights.safetensors", "--data", "data"
    error = get_cli_error(*arguments)
    assert "'fog'" in error and case.names[0] in error
    assert "class_map cannot be used" in get_cli_error(*arguments, "--class-map", "cityscapes")
    assert "is a classifier" in get_cli_error(*arguments, "--batch-stats")


def test_imagenet_synsets_are_matched_in_sorted_order_unless_the_model_names_them():
    synsets = tuple(f"n{7 * index:08d}" for index in range(1000))
    split = LabeledImages(np.array([0, 998]), np.zeros((2, 1, 1, 3), np.uint8))
    dataset = ClassificationDataset("imagenet", Classes(synsets), {"val": split}, [])
    names = tuple(f"class {index}" for index in range(1000))
    assert dataset.align_classes(Classes(names)).splits["val"].labels.tolist() == [0, 998]
    assert dataset.align_classes(Classes(synsets[::-1])).splits["val"].labels.tolist() == [999, 1]
    with pytest.raises(InputError, match="n00000000"):
        dataset.align_classes(Classes(names[1:]))


def test_run_writes_the_top_classes_of_each_image(case):
    write_images(case.images, ["images"] * IMAGE_COUNT)
    summary = run_cli_json(*RUN, "images", "--top", 2, "--stride", 3, "--frames", 4)
    assert (summary["frames"], summary["outputs"]) == (4, ["images-classes.csv"])
    for index, row in zip([0, 3, 6, 9], read_rows("images-classes.csv"), strict=True):
        probabilities = compute_softmax(case.logits[index])
        assert (row.pop("frame"), row.pop("exit")) == (str(index), str(case.exits[index]))
        assert Path(row.pop("source_file")) == Path(f"images/{index}.png")
        for rank, class_index in enumerate(np.argsort(-probabilities)[:2], 1):
            assert row.pop(f"class_{rank}") == f"'{case.names[class_index]}"
            probability = float(row.pop(f"probability_{rank}"))
            assert probability == pytest.approx(probabilities[class_index], abs=1e-4)
        assert list(row) == ["time"]
    assert run_cli_json(*RUN, "images/0.png")["outputs"] == ["0-classes.csv"]
    assert "source_file" in read_rows("0-classes.csv")[0]


def test_run_writes_a_video_to_standard_output(clip_path):
    result = run_cli("run", "--model", "weights.safetensors", "--video", clip_path, "-o", "-")
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert [float(row["time"]) for row in rows] == pytest.approx(
        get_frame_times(clip_path), abs=1e-3
    )
    assert list(rows[0])[-2:] == ["class_5", "probability_5"]
    assert f"{FRAME_COUNT} frames" in result.stderr


def test_run_replaces_only_an_earlier_output_that_is_not_being_written(case):
    write_images(case.images[:1], ["."])
    arguments = *RUN, "0.png", "-o", "a.csv"
    edited_content = "frame,time,class_1,probability_1\n0,0,fog,0.5\n"
    Path("a.csv").write_text(edited_content)
    assert "--overwrite" in get_cli_error(*arguments)
    assert Path("a.csv").read_text() == edited_content
    run_cli(*arguments, "--overwrite")
    run_cli(*arguments, "--top", 1)
    with lock_outputs([Path("a.csv")]):
        assert "another run is writing" in get_cli_error(*arguments)
    assert "class_2" not in read_rows("a.csv")[0]
    assert "also an input" in get_cli_error(*RUN, "0.png", "-o", "0.png", "--overwrite")


def test_ctrl_c_keeps_the_written_rows(clip_path, monkeypatch):
    write_row = TopClassesWriter.write

    def write_or_interrupt(writer, result):
        if result.index == 2:
            raise KeyboardInterrupt
        write_row(writer, result)

    monkeypatch.setattr(TopClassesWriter, "write", write_or_interrupt)
    result = run_cli(*RUN, clip_path, "-o", "a.csv", expected_status=1)
    assert "interrupted after 2 frames" in result.stderr
    assert len(read_rows("a.csv")) == 2


@pytest.mark.parametrize(
    "options, message",
    [
        ("--masks masks", "--masks cannot be used with a classifier"),
        ("--stats a.csv", "pass -o FILE.csv"),
        ("--confidence", "--confidence cannot"),
        ("--min-area 64", "--min-area cannot"),
        ("--show", "--show cannot"),
        ("-o a.mp4", "must be a .csv file"),
        ("--output-dir results", "is a classifier"),
        ("--model fcdn-lite --top 3", "--top cannot be used with a segmentation model"),
    ],
)
def test_run_refuses_the_options_of_the_other_task(clip_path, options, message):
    assert message in get_cli_error(*RUN, clip_path, *options.split())
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "weights.safetensors"]


def test_run_refuses_cameras_for_a_classifier():
    error = get_cli_error("run", "--model", "model.onnx", "--camera", "a.mp4", "--stats", "a.csv")
    assert "is a classifier" in error
