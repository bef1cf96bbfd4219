"""Tests of classifiers on the `cuda` backend, in Triton's interpreter."""

from contextlib import closing

import pytest

from fcdn_edge.backends import selection
from fcdn_edge.backends.selection import open_backend
from fcdn_edge.errors import InputError
from fcdn_edge.ir.exits import split_stages
from fcdn_edge.model.classifiers import DenseNet
from tests.backends.classifiers import ARCHITECTURES, assert_outputs_match, generate_classifier
from tests.backends.cuda.helpers import skip_kernel
from tests.backends.cuda.test_tiles import OverlapChecker

cuda_backend = pytest.importorskip("fcdn_edge.backends.cuda.backend")
cuda_tiles = pytest.importorskip("fcdn_edge.backends.cuda.tiles")

TOLERANCE = 2e-6  # allows only for the order of float32 sums


def open_without_warm_up(driver, model, batch_size):
    driver.run_kernel = skip_kernel
    backend = open_backend(model, "cuda", batch=batch_size)
    driver.run_kernel = cuda_backend.interpret_kernel
    driver.calls.clear()
    return closing(backend)


@pytest.mark.parametrize("name", ["3x3 stem", "7x7 stem"])
def test_a_batch_matches_numpy_reference_in_one_graph(driver, without_tuning, name):
    model, frames = generate_classifier(ARCHITECTURES[name])
    with open_without_warm_up(driver, model, 2) as backend:
        assert_outputs_match(backend.infer_batch(frames), model.plan, frames, TOLERANCE)
    assert driver.calls.count("cuGraphLaunch") == 1
    assert not driver.leaks


def test_stages_run_until_every_frame_has_exited(driver, monkeypatch):
    """The steps with a stride use split tiles, which read inputs before the previous step ends."""

    def select_tile(launch):
        if launch.variant.mode == "stride":
            return cuda_tiles.list_candidate_tiles(launch, 1000)[-1]._replace(position_count=256)
        return cuda_tiles.select_interpreter_tile(launch)

    monkeypatch.setattr(
        cuda_backend, "select_tiles", lambda launches, *_: list(map(select_tile, launches))
    )
    driver.attributes |= {"COMPUTE_CAPABILITY_MAJOR": 9, "COMPUTE_CAPABILITY_MINOR": 0}
    model, frames = generate_classifier(ARCHITECTURES["early exit"])
    with open_without_warm_up(driver, model, 2) as backend:
        OverlapChecker(driver, monkeypatch)
        # The third call reuses the first one's input buffer, which holds the frame that continues.
        for batch, stage_count in [(frames, 3), (frames[:1], 1), (frames[:1], 1)]:
            driver.calls.clear()
            assert_outputs_match(backend.infer_batch(batch), model.plan, batch, TOLERANCE)
            assert driver.calls.count("cuGraphLaunch") == stage_count
    assert not driver.leaks


def test_interpreted_backend_skips_the_steps_after_an_exit(monkeypatch):
    model, (frame, _) = generate_classifier(ARCHITECTURES["early exit"])
    launches = []

    def record_launch(*arguments, run_kernel=cuda_backend.interpret_kernel):
        launches.append(arguments)
        run_kernel(*arguments)

    monkeypatch.setattr(cuda_backend, "interpret_kernel", record_launch)
    outputs = open_backend(model, "cuda", batch=2).infer(frame)
    assert_outputs_match([outputs], model.plan, [frame], TOLERANCE)
    assert len(launches) == len(split_stages(model.plan)[0])


@pytest.mark.parametrize("is_correct, expected_backend", [(True, "cuda"), (False, "onnxruntime")])
def test_auto_selects_cuda_only_if_its_logits_match(
    driver, without_tuning, monkeypatch, is_correct, expected_backend
):
    model, _ = generate_classifier(DenseNet(growth=4, blocks=(1,), stem=4, stride=4))
    monkeypatch.setattr(selection, "select_cpu_backend", lambda model: "onnxruntime")  # no JIT
    monkeypatch.setattr(selection, "measure_latency", lambda backend, _: backend.name != "cuda")
    if not is_correct:
        driver.run_kernel = skip_kernel
    with closing(open_backend(model)) as backend:
        assert backend.name == expected_backend


def test_tuning_selects_a_tile_for_every_step(driver):
    model, _ = generate_classifier(ARCHITECTURES["early exit"])
    driver.run_kernel = skip_kernel
    with closing(open_backend(model, "cuda")) as backend:
        assert len(backend.tiles) == len(model.plan)
    assert not driver.leaks


def test_an_extra_output_is_rejected():
    model, _ = generate_classifier(ARCHITECTURES["7x7 stem"])
    with pytest.raises(InputError, match="extra_output must be None for 'classify'"):
        open_backend(model.with_extra_output("confidence"), "cuda")
