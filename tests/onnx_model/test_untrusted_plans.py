"""Tests that no plan which a model file can hold exhausts memory or overruns a buffer."""

import ctypes
import mmap
from dataclasses import replace
from functools import cache, partial
from itertools import product
from unittest import mock

import numpy as np
import psutil
import pytest

from fcdn_edge import InputError
from fcdn_edge.backends.cpu import backend as cpu_backend
from fcdn_edge.backends.cpu import workspace
from fcdn_edge.ir.plan import Step
from fcdn_edge.ir.validation import check_integer_plan
from fcdn_edge.model.layers import IMAGE_LEVEL, LOGITS_LEVEL, Span
from fcdn_edge.types import Size
from tests.helpers import build_integer_plan, generate_random_case, generate_random_classifier

CLASS_COUNT = 3
LOGITS_SPAN = Span(LOGITS_LEVEL, 0, CLASS_COUNT)
RESAMPLE_MODES = ["none", "stride", "pool", "up"]
MAX_RANDOM_CHANNELS = 16  # every span of `generate_span` stops at or before this channel
MIN_STEP_COUNT = 8
MAX_ATTEMPTS = 100_000
FRAME = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)


def test_plan_that_needs_more_than_the_total_memory_is_rejected(monkeypatch):
    memory = psutil.virtual_memory()._replace(total=10**8)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(InputError, match="smaller size"):
        cpu_backend.CpuBackend(build_integer_plan(*generate_random_case(0)), Size(4096, 2304))


def allocate_guarded_array(*shape, align_to_end):
    """Return a uint8 array that starts, or with `align_to_end` ends, at an inaccessible page."""
    byte_count = int(np.prod(shape))
    page_size = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, (byte_count // page_size + 3) * page_size), np.uint8)
    for guard_page in (memory[:page_size], memory[-page_size:]):
        address = ctypes.c_void_p(guard_page.ctypes.data)
        assert ctypes.CDLL(None).mprotect(address, page_size, 0) == 0
    start = len(memory) - page_size - byte_count if align_to_end else page_size
    return memory[start : start + byte_count].reshape(shape)


def create_step(source, target, resample, weight):
    return Step(
        name="step",
        source=source,
        target=target,
        weight=weight,
        bias=np.zeros(target.channels, np.int32),
        scale=np.ones(source.channels, np.float32),
        shift=np.zeros(source.channels, np.float32),
        resample=resample,
        weight_scale=np.ones(target.channels, np.float32),
    )


def generate_step(rng, source, target, resample):
    kernel_size = rng.choice([1, 3])
    shape = (target.channels, source.channels, kernel_size, kernel_size)
    return create_step(source, target, resample, rng.integers(-40, 40, shape, np.int8))


def generate_span(rng):
    start = 4 * int(rng.integers(3))
    return Span(int(rng.integers(6)), start, start + 4 * int(rng.integers(1, 3)))


@cache
def build_valid_suffix(source):
    """Return valid steps from `source` to the logits, in channels that no random step writes."""
    if source.level == 0:
        weight = np.ones((CLASS_COUNT, source.channels, 1, 1), np.int8)
        return (create_step(source, LOGITS_SPAN, "none", weight),)
    target = Span(source.level - 1, MAX_RANDOM_CHANNELS, MAX_RANDOM_CHANNELS + 4)
    weight = np.ones((target.channels, source.channels, 3, 3), np.int8)
    return (create_step(source, target, "up", weight), *build_valid_suffix(target))


def is_valid_prefix(steps):
    """Return whether `check_integer_plan` accepts `steps` when valid steps complete them."""
    try:
        check_integer_plan((*steps, *build_valid_suffix(steps[-1].target)), CLASS_COUNT)
    except InputError:
        return False
    return True


def generate_valid_plan(rng):
    """Return a plan of random steps, by rejection sampling against `check_integer_plan`."""
    steps = []
    for _ in range(MAX_ATTEMPTS):
        if rng.random() >= 0.999:  # restart, in case no step can extend this prefix
            steps = []
        source = steps[rng.integers(len(steps))].target if steps else Span(IMAGE_LEVEL, 0, 3)
        candidate = generate_step(
            rng, source, generate_span(rng), rng.choice(RESAMPLE_MODES).item()
        )
        candidate = replace(candidate, accumulate=rng.random() < 0.2)
        if is_valid_prefix([*steps, candidate]):
            steps.append(candidate)
        head_sources = [step.target for step in steps if step.target.level == 0]
        heads = [generate_step(rng, span, LOGITS_SPAN, "none") for span in head_sources]
        valid_heads = [head for head in heads if head.kernel_size == 1]
        if valid_heads and len(steps) >= MIN_STEP_COUNT:
            return (*steps, valid_heads[-1])
    raise AssertionError(f"found no valid plan in {MAX_ATTEMPTS} attempts")


def infer_with_guard_pages(plan, size, align_to_end):
    image = np.resize(FRAME, (size.height, size.width, 3))
    allocate = partial(allocate_guarded_array, align_to_end=align_to_end)
    with mock.patch.object(workspace, "_allocate_aligned", side_effect=allocate) as allocator:
        outputs = cpu_backend.CpuBackend(plan, size).infer(image)
    assert allocator.called
    return outputs


def run_classifiers_with_guard_pages():
    """Run each family at small and odd sizes, and return whether all logits are finite."""
    plans = [build_integer_plan(*generate_random_classifier(seed)) for seed in (1, 2)]
    sizes = [Size(32, 32), Size(33, 97), Size(129, 63)]
    cases = product(plans, sizes, (False, True))
    return all(np.isfinite(infer_with_guard_pages(*case)["logits"]).all() for case in cases)


def run_plans_with_guard_pages(plan_count):
    """Run random plans on the CPU backend, and return the resample modes that they used."""
    rng = np.random.default_rng(0)
    resample_modes = set()
    for index in range(plan_count):
        plan = generate_valid_plan(rng)
        size = Size(*rng.choice([32, 33, 63, 64, 65, 97, 129], 2).tolist())
        mask = infer_with_guard_pages(plan, size, align_to_end=index % 2 == 1)["mask"]
        assert mask.max() < CLASS_COUNT
        resample_modes |= {step.resample for step in plan}
    return resample_modes


def test_kernels_of_classifiers_stay_inside_their_buffers(run_with_memory_limit):
    assert run_with_memory_limit(run_classifiers_with_guard_pages)


def test_kernels_of_valid_plans_stay_inside_their_buffers(run_with_memory_limit):
    assert run_with_memory_limit(run_plans_with_guard_pages, 30) == set(RESAMPLE_MODES)
