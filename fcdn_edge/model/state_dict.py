"""Extraction of a network's tensors from a checkpoint that another program wrote."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from fcdn_edge.errors import InputError, require_module
from fcdn_edge.model.layers import MAX_WEIGHTS
from fcdn_edge.model.weights import Tensors

# The keys that identify the trained state_dict in a checkpoint with several, in priority order.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net")
_BATCH_COUNT_FIELD = "num_batches_tracked"


def read_torch_state_dict(path: Path, first_keys: tuple[str, ...]) -> Tensors:
    """Return the float32 tensors of the network in `path` that has one of `first_keys`.

    Raises:
        InputError: PyTorch is not installed, or `path` does not contain exactly one such network.
    """
    require_module("torch", f"reading {path}")
    import torch

    from fcdn_edge.model.torch_file import SkippedObject, read_torch_file

    content = read_torch_file(path, skip_objects=True)
    state = _find_state_dict(content, first_keys, path)
    if state is None:
        description = "no pytorch_tiramisu state_dict, nor a timm or torchvision DenseNet's"
        values = content.values() if isinstance(content, dict) else [content]
        if any(isinstance(value, SkippedObject) for value in values):
            raise InputError(
                f"{path} contains pickled code, and {description}",
                remedy="save only the model's state_dict()",
            )
        raise InputError(
            f"{path} contains {description}", remedy="for an fcdn-train run, pass its directory"
        )
    state = {key: value for key, value in state.items() if torch.is_tensor(value)}
    element_count = sum(tensor.numel() for tensor in state.values())
    if element_count > MAX_WEIGHTS:
        raise InputError(
            f"{path} can contain at most {MAX_WEIGHTS:,} tensor elements, got {element_count:,}"
        )
    for key, tensor in state.items():
        if tensor.layout != torch.strided or not tensor.is_cpu or tensor.is_quantized:
            raise InputError(f"{path}: {key!r} must be a dense, unquantized tensor with data")
    return {key: tensor.detach().float().numpy() for key, tensor in state.items()}


def read_safetensors_state_dict(path: Path, first_key: str) -> Tensors | None:
    """Return the float32 tensors of the network in `path` that has `first_key`, or else None.

    Raises:
        InputError: The file is damaged, has several such networks, or has a type that NumPy lacks.
    """
    try:
        with safetensors.safe_open(path, "np") as file:
            keys = _find_state_dict({key: key for key in file.keys()}, (first_key,), path)  # noqa: SIM118
            if keys is None:
                return None
            return {name: file.get_tensor(key).astype(np.float32) for name, key in keys.items()}
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged or truncated: {error}") from error
    except (TypeError, AttributeError) as error:
        raise InputError(
            f"cannot read the tensors of {path}: {error}", remedy="save them as float32 or float16"
        ) from error


def _find_state_dict(
    content: Any, first_keys: tuple[str, ...], path: Path
) -> dict[str, Any] | None:
    """Return the network's entries in `content` or in one of its values, or None if it has none.

    Wrappers such as DataParallel, torch.compile and Lightning add a prefix to each key, which is
    removed.

    Raises:
        InputError: `content` has several networks, and _STATE_DICT_KEYS selects no single one.
    """
    if not isinstance(content, dict):
        return None
    candidates = {
        name: {str(key).replace("_orig_mod.", ""): tensor for key, tensor in value.items()}
        for name, value in [("", content), *content.items()]
        if isinstance(value, dict)
    }
    locations = [
        (name, key.removesuffix(first_key))
        for name, state in candidates.items()
        for key in state
        for first_key in first_keys
        if key.endswith(first_key)
    ]
    for preferred_name in _STATE_DICT_KEYS:
        locations = [item for item in locations if item[0] == preferred_name] or locations
    if not locations:
        return None
    if len(locations) > 1:
        names = ", ".join(f"{name}.{prefix}".strip(".") for name, prefix in locations)
        raise InputError(
            f"{path} contains {len(locations)} networks ({names})",
            remedy="save only the state_dict() of the one to use",
        )
    name, prefix = locations[0]
    return {
        key.removeprefix(prefix): value
        for key, value in candidates[name].items()
        if key.startswith(prefix) and not key.endswith(_BATCH_COUNT_FIELD)
    }
