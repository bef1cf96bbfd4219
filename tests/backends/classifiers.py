"""Random classifiers and their expected outputs, for the tests of the GPU backends."""

import numpy as np

from fcdn_edge.ir.exits import compute_confidence, find_exits, select_exits
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.model.classifiers import DenseNet, MultiScaleDenseNet
from fcdn_edge.model.weights import Weights, WeightsMetadata
from fcdn_edge.onnx_model.serialization import create_model
from fcdn_edge.types import Classes, Size
from tests.helpers import _generate_tensors, build_integer_plan, iterate_logits_with_numpy

ODD_SIZE = Size(37, 34)
ARCHITECTURES = {
    "3x3 stem": DenseNet(growth=12, blocks=(1, 1), stem=8, compression=0.5),
    "7x7 stem": DenseNet(growth=20, blocks=(1, 1), stem=72, squeeze=1, stride=4),
    "early exit": MultiScaleDenseNet((4, 8), (1, 1, 1), (4, 12), squeeze=0, exit_width=12),
}


def generate_classifier(
    architecture, size=ODD_SIZE, class_count=21, precision="int8", is_linear=False
):
    """Return a random model, and two frames for it.

    With early exits, the first frame takes the first exit, and the second takes the last one.
    With `is_linear`, every ReLU has positive inputs. No channel is then constant, which would make
    the constants of the INT8 graph overflow FP16.
    """
    rng = np.random.default_rng(0)
    classes = Classes(tuple(f"c{index}" for index in range(class_count)))
    metadata = WeightsMetadata(architecture, classes, size)
    tensors = _generate_tensors(metadata.layers, 0, rng)
    if is_linear:
        tensors |= {name: array / 20 for name, array in tensors.items() if "norm.weight" in name}
        tensors |= {name: array + 2 for name, array in tensors.items() if "norm.bias" in name}
    weights = Weights(metadata, tensors)
    frame = rng.integers(0, 256, (size.height, size.width, 3), np.uint8)
    plan = build_integer_plan(weights, frame)
    frames = [frame, frame // 3]
    thresholds = dict.fromkeys(range(len(find_exits(plan)) - 1), 1.0)
    if thresholds:
        confidences = [compute_confidence(list_exit_logits(plan, frame)[0]) for frame in frames]
        thresholds[0] = float(np.mean(confidences))
        frames = [frames[index] for index in np.argsort(confidences)[::-1]]
    plan = select_exits(plan if precision == "int8" else lower_weights(weights), thresholds)
    return create_model(weights, plan, precision), frames


def list_exit_logits(plan, frame):
    """Return the reference logits [classes] of each exit of the quantized `plan`."""
    return [logits.ravel() for logits in iterate_logits_with_numpy(plan, frame)]


def assert_outputs_match(results, plan, frames, tolerance):
    """Compare `results` with the reference, for the `plan` and `frames` of `generate_classifier`.

    `tolerance` is a fraction of the range of the logits.
    """
    for index, (outputs, frame) in enumerate(zip(results, frames, strict=True)):
        exit_logits = list_exit_logits(plan, frame)
        expected_exit = len(exit_logits) - 1 if index else 0
        expected = exit_logits[expected_exit]
        assert list(outputs) == (["logits", "exit"] if len(exit_logits) > 1 else ["logits"])
        assert outputs.get("exit", 0) == expected_exit
        assert outputs["logits"].dtype == np.float32
        atol = tolerance * np.ptp(expected)
        np.testing.assert_allclose(outputs["logits"], expected, rtol=0, atol=atol)
