"""Resolution of a model argument to a file and its format."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from fcdn_edge.errors import InputError
from fcdn_edge.model.densenet_import import (
    DENSENET_FIRST_KEY,
    download_densenet,
    import_densenet_weights,
)
from fcdn_edge.model.hub import HUB_PREFIX
from fcdn_edge.model.state_dict import read_safetensors_state_dict, read_torch_state_dict
from fcdn_edge.model.tiramisu_import import TIRAMISU_FIRST_KEY, import_tiramisu_weights
from fcdn_edge.model.weights import Weights, read_weights
from fcdn_edge.types import Task
from fcdn_edge.utils.files import PathLike

BUNDLED_MODELS = {
    path.stem: path for path in sorted(Path(__file__).with_name("bundled").glob("*.safetensors"))
}
MAX_MODEL_BYTES = 1 << 30
TASK_NOUNS: dict[Task | None, str] = {
    "segment": "a segmentation model",
    "classify": "a classifier",
}

ModelFormat = Literal["weights", "pytorch", "onnx"]


def resolve_model(model: PathLike) -> tuple[Path, ModelFormat]:
    """Return the path of `model` and its format, detected from the content and not the suffix.

    Args:
        model: The name of a bundled model, a model file, the directory of a training run, or
            "hf:OWNER/NAME" for a timm DenseNet on the Hugging Face Hub, which is downloaded.

    Raises:
        InputError: The file does not exist, exceeds 1 GiB, or has an unsupported format.
    """
    path = BUNDLED_MODELS.get(model) if isinstance(model, str) else None
    if _is_hub_model(model):
        path = download_densenet(str(model).removeprefix(HUB_PREFIX))
    path = path or Path(model)
    if (path / "weights.safetensors").is_file():
        path /= "weights.safetensors"
    if path.is_dir():
        raise InputError(
            f"{path} is a directory with no weights.safetensors",
            remedy="check that its training run has finished",
        )
    if not path.is_file():
        raise InputError(
            f"{path} does not exist", remedy=f"the bundled models are {', '.join(BUNDLED_MODELS)}"
        )
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise InputError(f"{path} is larger than 1 GiB, the limit for a model file")
    return path, _detect_format(path)


def _is_hub_model(model: PathLike) -> bool:
    return isinstance(model, str) and model.startswith(HUB_PREFIX)


def _detect_format(path: Path) -> ModelFormat:
    with path.open("rb") as file:
        header = file.read(9)
    if header[4:] == b"\0\0\0\0{":  # safetensors: a little-endian uint64 length, then JSON
        return "weights"
    if header.startswith((b"PK\x03\x04", b"\x80\x02")):  # a zip archive, or pickle protocol 2
        return "pytorch"
    if header.startswith(b"\x08"):  # the protobuf tag of ModelProto.ir_version
        return "onnx"
    problem = "is none of these" if header else "is empty"
    raise InputError(f"a model must be a safetensors, PyTorch or ONNX file, and {path} {problem}")


def load_weights(model: PathLike, task: Task | None = "segment") -> Weights:
    """Return the weights in `model`, which may be from pytorch_tiramisu, timm or torchvision.

    Args:
        model: Any value that `resolve_model` accepts.
        task: The task that the weights must be for, or None for any.

    Raises:
        InputError: The file is missing or invalid, is an ONNX model, or is for another task.
    """
    path, model_format = resolve_model(model)
    if model_format == "onnx":
        raise InputError(
            f"{path} is already exported", remedy="pass the weights that it was exported from"
        )
    if model_format == "pytorch":
        state = read_torch_state_dict(path, (DENSENET_FIRST_KEY, TIRAMISU_FIRST_KEY))
    else:
        state = read_safetensors_state_dict(path, DENSENET_FIRST_KEY) or {}
    if DENSENET_FIRST_KEY in state:
        weights = import_densenet_weights(state, path, _is_hub_model(model))
    elif state:
        weights = import_tiramisu_weights(state, path)
    else:
        weights = read_weights(path)
    check_task(model, weights.metadata.architecture.task, task)
    return weights


def check_task(model: PathLike, task: Task, expected_task: Task | None) -> None:
    """Raise InputError if `model` is for `task`, and `expected_task` is another one."""
    if expected_task not in (None, task):
        raise InputError(
            f"{model} is {TASK_NOUNS[task]}, and this needs {TASK_NOUNS[expected_task]}"
        )
