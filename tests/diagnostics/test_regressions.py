"""The comparison of fcdn-bench results with a baseline."""

import json
from dataclasses import asdict, replace

import pytest

from fcdn_edge import InputError
from fcdn_edge.diagnostics.benchmark_results import BenchmarkResult, Timing, read_benchmark
from fcdn_edge.diagnostics.regressions import compare_results
from fcdn_edge.types import Size
from tests.helpers import ROOT

IOU = {"Road": 90.0, "Car": 30.0, "Sign": None}
TIMING = Timing("m", "int8", "cpu", Size(64, 64), 10.0, 11.0, 99.0, 4.0, 200.0, 60.0, IOU, 2.0)
BASELINE = BenchmarkResult("machine", 2, "data", [TIMING], "digest", "avx2")
OTHER_CPU = {"machine": "other"}
OTHER_INSTRUCTION_SET = {"machine": "other", "instruction_set": "avx512vnni"}


def find_regressions(result, baseline=BASELINE):
    comparison = compare_results(result, baseline)
    return comparison.latency_regressions, comparison.accuracy_regressions


def create_result(setup, **timing_fields):
    return replace(BASELINE, **setup, timings=[replace(TIMING, **timing_fields)])


@pytest.mark.parametrize(
    "setup, change, expected_message",
    [
        ({}, {"median_ms": 30.0}, None),  # the reference workload slowed by the same factor
        ({}, {"relative": 4.3, "convolution_ratio": 9.0}, None),
        ({}, {"relative": 4.8}, "m int8 cpu 64x64 is 20% slower (limit 15% slower)"),
        ({"instruction_set": None}, {"relative": 4.8}, "is 20% slower"),
        ({"threads": 4}, {"relative": 9.0, "convolution_ratio": 2.2}, None),
        ({"threads": 4}, {"convolution_ratio": 2.4}, "is 20% slower"),
        (OTHER_CPU, {"relative": 9.0, "convolution_ratio": 2.2}, None),
        (OTHER_CPU, {"convolution_ratio": 2.4}, "is 20% slower"),
        (OTHER_INSTRUCTION_SET, {"convolution_ratio": 4.5}, None),
        (OTHER_INSTRUCTION_SET, {"convolution_ratio": 4.7}, "130% slower, avx2 to avx512vnni"),
    ],
)
def test_latency_is_compared_by_the_ratio_that_suits_the_setup(setup, change, expected_message):
    messages, _ = find_regressions(create_result(setup, **change))
    assert [expected_message in message for message in messages] == [True] * bool(expected_message)


@pytest.mark.parametrize("setup", [{}, {"threads": 4}, OTHER_CPU, OTHER_INSTRUCTION_SET])
@pytest.mark.parametrize(
    "change, expected_messages",
    [
        ({"miou": 59.9, "iou": {"car": 28.5, "road": 91.3, "sign": None}}, []),
        ({"miou": 59.5}, ["m int8 cpu 64x64 lost 0.50 mIoU (limit 0.2)"]),
        ({"iou": {"Road": 93.0, "Car": 27.0}}, ["m int8 cpu 64x64 lost 3.00 IoU on Car (limit 2)"]),
        (
            {"model": "new", "size": Size(96, 64), "miou": 59.0},
            ["new int8 cpu 96x64 (was m int8 cpu 64x64) lost 1.00 mIoU (limit 0.2)"],
        ),
    ],
)
def test_accuracy_is_compared_per_class_in_any_setup(setup, change, expected_messages):
    assert find_regressions(create_result(setup, **change)) == ([], expected_messages)


@pytest.mark.parametrize(
    "change",
    [
        {"data": None},
        {"data_sha256": "other"},
        {"timings": []},
        {"timings": [replace(TIMING, precision="fp32")]},
        {"timings": [replace(TIMING, model="a"), replace(TIMING, model="b")]},
    ],
)
def test_an_incomparable_baseline_is_rejected(change):
    with pytest.raises(InputError, match="baseline"):
        find_regressions(replace(BASELINE, **change))


def test_cases_are_matched_by_name_and_then_in_order():
    slow_timing = replace(TIMING, miou=50.0, relative=8.0)
    duplicates = replace(BASELINE, timings=[TIMING, slow_timing])
    assert find_regressions(duplicates, duplicates) == ([], [])
    baseline = replace(BASELINE, timings=[replace(TIMING, model="old"), slow_timing])
    result = replace(BASELINE, timings=[slow_timing, replace(TIMING, model="new")])
    assert find_regressions(result, baseline) == ([], [])


def test_a_case_with_nothing_to_compare_is_rejected():
    fields = {"backend": "cuda", "miou": None, "iou": None, "convolution_ratio": None}
    baseline = create_result({"data": None}, **fields)
    with pytest.raises(InputError, match="only on the baseline's machine"):
        find_regressions(replace(baseline, machine="other"), baseline)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_results_are_read_whole_and_usable_as_a_baseline(version, caplog):
    path = ROOT / f"tests/stored/bench-{version}.json"
    baseline = read_benchmark(path)
    fields = json.loads(json.dumps(asdict(baseline)))
    stored_fields = json.loads(path.read_text())
    assert stored_fields.pop("format") == version
    assert stored_fields.pop("timings")[0].items() <= fields["timings"][0].items()
    assert stored_fields.items() <= fields.items()

    (old,) = baseline.timings
    new = replace(old, miou=old.miou - 1, relative=2 * old.relative, convolution_ratio=1e3)
    result = replace(baseline, data_sha256=baseline.data_sha256 or "0", timings=[new])
    expected_accuracy = [f"{old.label} lost 1.00 mIoU (limit 0.2)"]
    expected_latency = [f"{old.label} is 100% slower (limit 15% slower)"]
    assert find_regressions(result, baseline) == (expected_latency, expected_accuracy)
    assert ("only its dataset's name" in caplog.text) == (version == 1)
    assert ("no class scores" in caplog.text) == (version < 3)

    latency, accuracy = find_regressions(replace(result, machine="other"), baseline)
    assert accuracy == expected_accuracy
    assert bool(latency) == ("is not checked" not in caplog.text) == (version == 3)


def test_stored_classifier_results_are_read_whole_and_refused_as_a_baseline():
    path = ROOT / "tests/stored/bench-4.json"
    baseline = read_benchmark(path)
    assert json.loads(json.dumps({"format": 4, **asdict(baseline)})) == json.loads(path.read_text())
    with pytest.raises(InputError, match="results of classifiers"):
        find_regressions(baseline, baseline)


def test_format_1_identifies_its_dataset_by_name():
    baseline = read_benchmark(ROOT / "tests/stored/bench-1.json")
    with pytest.raises(InputError, match="the baseline was scored on streets"):
        find_regressions(replace(baseline, data="other", data_sha256="0"), baseline)
