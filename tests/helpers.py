"""Command runners, random networks and the NumPy reference that tests share."""

import importlib
import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.lib.stride_tricks import sliding_window_view

from fcdn_edge.calib.observers import PlanObserver
from fcdn_edge.calib.quantization import quantize_plan
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.ir.plan import get_target_size
from fcdn_edge.model.architecture import Architecture
from fcdn_edge.model.classifiers import DenseNet, MultiScaleDenseNet
from fcdn_edge.model.layers import IMAGE_LEVEL, LOGITS_LEVEL
from fcdn_edge.model.weights import Weights, WeightsMetadata, get_tensor_shapes
from fcdn_edge.types import Classes, Size

ROOT = Path(__file__).parent.parent
SMALL_SIZE = Size(160, 120)
VARIANT_SEEDS = range(100, 112)  # seeds that randomize every field of the architecture
_COMMAND_MODULES = {"eval": "evaluate"}
_MAX_REFERENCE_CHANNELS = 1200


def require_program(program):
    """Return the path of the executable `program`, or skip the test if it is not installed."""
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


def run_cli(name, *arguments, expected_status=0):
    """Run fcdn-`name` in this process, assert its `expected_status`, and return the result.

    An exception that the command does not handle propagates.
    """
    main = importlib.import_module(f"fcdn_edge.cli.{_COMMAND_MODULES.get(name, name)}").main
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result


def run_cli_json(name, *arguments, expected_status=0):
    """Run fcdn-`name` with --json, as `run_cli` does, and return its parsed output."""
    return json.loads(run_cli(name, *arguments, "--json", expected_status=expected_status).stdout)


def get_cli_error(name, *arguments):
    """Assert that fcdn-`name` exits with status 2, one error and no stdout. Return its stderr."""
    result = run_cli(name, *arguments, expected_status=2)
    assert result.stderr.count("Error:") == 1 and not result.stdout
    return result.stderr


def get_script_path(name):
    """Return the path of the installed console script fcdn-`name`."""
    return str(Path(sys.executable).with_name(f"fcdn-{name}"))


def start_cli(name, *arguments, **popen_options):
    """Start fcdn-`name` with text pipes for stdout and stderr, and return its `Popen`."""
    command = [get_script_path(name), *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen_options
    )


def wait_until(condition, timeout_seconds=120):
    """Poll `condition()` and return its first true value. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition is false after {timeout_seconds} s"
        time.sleep(0.02)
    return value


def generate_random_case(seed):
    """Return `(weights, frame)`: a random network, and a uint8 RGB frame of its random input size.

    The batch normalization scales include negative values. With an odd `seed`, all consumers of a
    channel share its normalization. Tests depend on the cases of specific seeds, so the order of
    the random draws must not change.
    """
    rng = np.random.default_rng(seed)
    blocks = tuple(rng.integers(1, 4, rng.integers(1, 6)).tolist())
    growth_rate, stem_width = (4 * rng.integers(1, 5, 2)).tolist()
    class_count = int(rng.integers(2, 15))
    architecture = Architecture(growth_rate, blocks, int(rng.integers(1, 4)), stem_width)
    if seed in VARIANT_SEEDS:
        architecture = _generate_variant(architecture, seed, rng)
    metadata = WeightsMetadata(
        architecture,
        Classes(tuple(f"c{index}" for index in range(class_count)), ((0, 0, 0),) * class_count),
        size=Size(*rng.integers(32, 100, 2).tolist()),
        mean=tuple(rng.uniform(90, 140, 3).tolist()),
        std=tuple(rng.uniform(50, 80, 3).tolist()),
    )
    weights = Weights(metadata, _generate_tensors(metadata.layers, seed, rng))
    width, height = metadata.size
    return weights, rng.integers(0, 256, (height, width, 3), np.uint8)


def _generate_variant(architecture, seed, rng):
    depth = len(architecture.blocks)

    def sample_integers(low, high, count=depth, multiplier=1):
        return tuple((multiplier * rng.integers(low, high + 1, count)).tolist())

    variant = replace(
        architecture,
        growth=sample_integers(1, 4, count=depth + 1, multiplier=4),
        blocks=sample_integers(0, 3),
        activation="after" if seed // 2 % 2 else "before",
        squeeze=int(rng.integers(3)),
        compression=float(rng.choice([0.3, 0.5, 1])),
    )
    if seed % 3:
        variant = replace(variant, up_blocks=sample_integers(0, 3))
    else:
        variant = replace(variant, classic=sample_integers(1, 6, multiplier=4))
    if seed % 4 == 3 or seed % 5 == 0:
        variant = replace(variant, stride=2, blocks=(0, *variant.blocks[1:]))
    return variant


def _generate_tensors(layers, seed, rng):
    tensors = {}
    for name, shape in get_tensor_shapes(layers).items():
        if seed % 2 and "norm" in name:
            # Restarting the generator for each field gives every layer the same values.
            field = name.split(".")[-1]
            values = np.random.default_rng([seed, len(field)]).normal(size=shape)
        else:
            values = rng.normal(size=shape)
        if len(shape) == 4:
            values /= np.sqrt(np.prod(shape[1:]))
        elif name.endswith("_var"):
            values = 0.5 + np.abs(values)
        elif not name.endswith("norm.weight"):
            values *= 0.2
        tensors[name] = values.astype(np.float32)
    return tensors


def build_integer_plan(weights, frame):
    """Return the quantized plan of `weights`, calibrated on `frame` with min-max ranges."""
    plan = lower_weights(weights)
    observer = PlanObserver(plan, [frame], 1)
    return quantize_plan(plan, observer.compute_calibration("minmax"))


def generate_random_classifier(seed):
    """Return `(weights, frame)` for a random classifier. `seed % 3` selects its family."""
    rng = np.random.default_rng([seed, 1])

    def sample_integers(high, count, multiplier=1):
        return tuple((multiplier * rng.integers(1, high + 1, count)).tolist())

    options = {"squeeze": int(rng.integers(4)), "compression": float(rng.choice([0.5, 0.7, 1]))}
    if seed % 3 == 2:
        growth, stem = (sample_integers(3, 2 + seed % 2, 4) for _ in range(2))
        architecture = MultiScaleDenseNet(
            growth, sample_integers(2, 3), stem, exit_width=12, **options
        )
    else:
        growth, stem = sample_integers(4, 2, 4)
        blocks = sample_integers(2, rng.integers(2, 4))
        architecture = DenseNet(growth, blocks, stem, stride=(1, 4)[seed % 3], **options)
    classes = Classes(tuple(f"c{index}" for index in range(rng.integers(2, 40))))
    metadata = WeightsMetadata(architecture, classes, Size(*rng.integers(32, 90, 2).tolist()))
    weights = Weights(metadata, _generate_tensors(metadata.layers, 2 * seed, rng))
    width, height = metadata.size
    return weights, rng.integers(0, 256, (height, width, 3), np.uint8)


def infer_with_numpy(plan, frame):
    """Return the class ids [H, W] that the quantized `plan` defines for `frame` [H, W, 3]."""
    return next(iterate_logits_with_numpy(plan, frame)).argmax(0)


def iterate_logits_with_numpy(plan, frame):
    """Yield the logits [classes, H, W] of each exit of the quantized `plan`, for `frame`.

    This slow, direct implementation is the reference for the fused kernels.
    """
    buffers = {IMAGE_LEVEL: frame.transpose(2, 0, 1).astype(float)}
    for step in plan:
        scale, shift = (array[:, None, None].astype(float) for array in step.get_affine())
        x = buffers[step.source.level][step.source.slice]
        x = x if step.operator == "linear" else np.rint(x * scale + shift)
        x = x.clip(0, 127) if step.has_relu else x
        sums = _pool(x, step) if step.is_pooling else _convolve(x, step)
        width, height = get_target_size(step, Size.from_image(frame))
        if step.resample == "stride":
            sums = sums[:, ::2, ::2]
        if step.resample == "pool":
            sums = sums[:, : 2 * height, : 2 * width].reshape(-1, height, 2, width, 2).max((2, 4))
        sums = (sums[:, :height, :width] + step.bias[:, None, None]).astype(np.float32)
        weight_scale = step.weight_scale[:, None, None]
        if step.target.level == LOGITS_LEVEL:
            yield sums * weight_scale
            continue
        buffer = buffers.setdefault(
            step.target.level, np.zeros((_MAX_REFERENCE_CHANNELS, height, width))
        )
        result = sums.astype(float) * weight_scale + buffer[step.target.slice]
        is_rounded = step.operator != "global_pool"
        buffer[step.target.slice] = np.rint(result).clip(-128, 127) if is_rounded else result


def _pool(x, step):
    """Return the pooling of `x` [C, H, W] times the weights, without bias or cropping."""
    if step.operator == "global_pool":
        pooled = x.mean((1, 2), keepdims=True)
    elif step.operator == "max_pool":
        padded = np.pad(x, [(0, 0), (1, 1), (1, 1)])
        pooled = sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2].max((3, 4))
    else:
        pooled = sliding_window_view(x, (2, 2), (1, 2))[:, ::2, ::2].mean((3, 4))
    return pooled * step.weight[:, 0]


def _convolve(x, step):
    """Return the convolution of `x` [C, H, W], without bias, downsampling or cropping."""
    weight = step.weight.astype(float)
    taps = np.ndindex(step.kernel_size, step.kernel_size)
    _, height, width = x.shape
    if step.resample == "up":
        sums = np.zeros((len(weight), 2 * height + 2, 2 * width + 2))
        for i, j in taps:
            products = np.tensordot(weight[..., i, j], x, 1)
            sums[:, i : i + 2 * height : 2, j : j + 2 * width : 2] += products
        return sums
    padding = step.kernel_size // 2
    x = np.pad(x, [(0, 0), (padding, padding), (padding, padding)])
    return sum(
        np.tensordot(weight[..., i, j], x[:, i : i + height, j : j + width], 1) for i, j in taps
    )
