"""Conversion of DenseNet classifiers in the layout of timm and torchvision."""

from __future__ import annotations

import logging
import re
from collections import Counter
from itertools import count, takewhile
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from fcdn_edge.errors import InputError
from fcdn_edge.model.classifiers import IMAGENET_SIZE, DenseNet
from fcdn_edge.model.hub import (
    CONFIG_FILE_NAME,
    HUB_PREFIX,
    download_hub_file,
    download_imagenet_names,
)
from fcdn_edge.model.weights import Tensors, Weights, WeightsMetadata, get_tensor_shapes
from fcdn_edge.types import Classes, Size

logger = logging.getLogger(__name__)

DENSENET_FIRST_KEY = "features.conv0.weight"
IMAGENET_CLASS_COUNT = 1000
# timm saves weights under these names, with a config.json in the same directory.
TIMM_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")


class _Preprocessing(BaseModel):
    """The `pretrained_cfg` of timm's config.json. The defaults are ImageNet's."""

    input_size: tuple[Literal[3], int, int] = (3, IMAGENET_SIZE.height, IMAGENET_SIZE.width)
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    crop_pct: float = 0.875
    crop_mode: Literal["center"] = "center"


class _ModelArguments(BaseModel):
    """The constructor arguments that change the result but not the tensors."""

    act_layer: Literal["relu"] = "relu"
    norm_layer: Literal["batchnorm2d", "batchnorm"] = "batchnorm2d"
    aa_layer: None = None
    global_pool: Literal["avg"] = "avg"


class TimmConfig(BaseModel):
    """The fields of timm's config.json that define the model."""

    architecture: Annotated[str, Field(pattern=r"^(tv_)?densenet\d*$")]
    pretrained_cfg: _Preprocessing
    global_pool: Literal["avg"] = "avg"
    model_args: _ModelArguments | None = None
    label_names: Annotated[
        list[Any] | dict[int, Any] | None,
        Field(validation_alias=AliasChoices("label_names", "labels")),
    ] = None
    model_config = {"protected_namespaces": ()}


def download_densenet(repository: str) -> Path:
    """Return the path of the weights in the timm `repository`, which is "OWNER/NAME".

    Raises:
        InputError: The download fails, or the repository has another architecture.
    """
    _read_config(download_hub_file(repository, CONFIG_FILE_NAME), HUB_PREFIX + repository)
    return download_hub_file(repository, TIMM_FILE_NAMES[0])


def import_densenet_weights(state: Tensors, path: Path, is_from_hub: bool = False) -> Weights:
    """Return the weights in `state`, a DenseNet's state_dict that was read from `path`.

    Args:
        state: The float32 tensors, under the keys of timm or torchvision.
        path: Their file. If timm saved it, the config.json next to it is read too.
        is_from_hub: Whether ImageNet's class names may be downloaded.

    Raises:
        InputError: `DenseNet` cannot represent the network, or a value is invalid.
    """
    config = TimmConfig(architecture="densenet", pretrained_cfg=_Preprocessing())
    config_path = path.with_name(CONFIG_FILE_NAME)
    if path.name in TIMM_FILE_NAMES and config_path.is_file():
        config = _read_config(config_path, config_path)
    state = _normalize_keys(state)
    preprocessing = config.pretrained_cfg
    red, green, blue = zip(preprocessing.mean, preprocessing.std, strict=True)
    try:
        architecture = _infer_architecture(state)
        if "classifier.weight" not in state:
            raise InputError("its head must be one linear layer, named classifier")
        class_count = _get_shape(state, "classifier.weight", 2)[0]
        metadata = WeightsMetadata(
            architecture,
            _name_classes(config, class_count, is_from_hub),
            Size(preprocessing.input_size[2], preprocessing.input_size[1]),
            mean=(255 * red[0], 255 * green[0], 255 * blue[0]),
            std=(255 * red[1], 255 * green[1], 255 * blue[1]),
            crop_fraction=preprocessing.crop_pct,
        )
        state["classifier.weight"] = state["classifier.weight"][..., None, None]
        keys = {get_densenet_key(key): key for key in get_tensor_shapes(metadata.layers)}
        return Weights(metadata, {keys.get(key, key): tensor for key, tensor in state.items()})
    except InputError as error:
        raise InputError(f"cannot import the DenseNet in {path}: {error}") from error


def get_densenet_key(key: str) -> str:
    """Return timm's and torchvision's name for the tensor `key`, such as "block0_1.conv.weight"."""
    layer_name, submodule, field = key.split(".")
    numbers = [int(digits) + 1 for digits in re.findall(r"\d+", layer_name)]
    template = {
        "stem": "features.{submodule}0",
        "block__squeeze": "features.denseblock{0}.denselayer{1}.{submodule}1",
        "block_": "features.denseblock{0}.denselayer{1}.{submodule}2",
        "transition_pool": "features.transition{0}.norm",
        "transition": "features.transition{0}.conv",
        "head_pool": "features.norm5",
        "head": "classifier",
    }[re.sub(r"\d+", "", layer_name)]
    return f"{template.format(*numbers, submodule=submodule)}.{field}"


def _read_config(path: Path, origin: object) -> TimmConfig:
    try:
        return TimmConfig.model_validate_json(path.read_bytes())
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        has_value = field_path and first_error["type"] != "missing"
        raise InputError(
            f"{origin} is not a timm DenseNet with a 7x7 stem, ReLU and plain pooling: "
            f"{field_path or CONFIG_FILE_NAME}: {first_error['msg']}"
            + (f", got {first_error['input']!r}" if has_value else "")
        ) from error


def _normalize_keys(state: Tensors) -> Tensors:
    """Rename torchvision's old `norm.1` to `norm1`, and the only layer of a `Sequential` head."""
    head_modules = {key.rpartition(".")[0] for key in state if key.startswith("classifier.")}
    head_module = head_modules.pop() if len(head_modules) == 1 else "classifier"
    old_pattern = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")
    return {
        old_pattern.sub(r"\1\2", key).replace(head_module, "classifier"): tensor
        for key, tensor in state.items()
    }


def _get_shape(state: Tensors, key: str, dimension_count: int = 4) -> tuple[int, ...]:
    if key not in state:
        raise InputError(f"tensor {key} is missing")
    shape = state[key].shape
    if len(shape) != dimension_count or 0 in shape:
        raise InputError(f"tensor {key} must have {dimension_count} non-empty axes, got {shape}")
    return shape


def _infer_architecture(state: Tensors) -> DenseNet:
    """Return the architecture that the shapes in `state` imply. `Weights` verifies every shape."""
    stem_width, *stem_shape = _get_shape(state, DENSENET_FIRST_KEY)
    if stem_shape != [3, 7, 7]:
        raise InputError(
            "the stem must be one 7x7 convolution of 3 channels, got a "
            f"{stem_shape[1]}x{stem_shape[2]} convolution of {stem_shape[0]}"
        )
    growth, squeeze_width, *_ = _get_shape(state, "features.denseblock1.denselayer1.conv2.weight")
    pattern = re.compile(r"features\.denseblock(\d+)\.denselayer\d+\.conv2\.weight")
    layer_counts = Counter(int(match[1]) for key in state if (match := pattern.fullmatch(key)))
    blocks = tuple(takewhile(bool, (layer_counts[number] for number in count(1))))
    transition_shapes = [
        _get_shape(state, f"features.transition{number}.conv.weight")
        for number in range(1, len(blocks))
    ]
    # Each transition rounds down, so the largest ratio reproduces them all.
    compression = max((shape[0] / shape[1] for shape in transition_shapes), default=1.0)
    return DenseNet(growth, blocks, stem_width, squeeze_width // growth, compression, stride=4)


def _name_classes(config: TimmConfig, class_count: int, is_from_hub: bool) -> Classes:
    """Return the classes that `config` names, else ImageNet's if they apply, else the indices."""
    labels = config.label_names or []
    if isinstance(labels, dict):
        labels = [labels.get(index, index) for index in range(class_count)]
    if not labels and is_from_hub and class_count == IMAGENET_CLASS_COUNT:
        try:
            labels = download_imagenet_names()
        except InputError as error:
            logger.warning("the classes are named by their indices: %s", error.reason)
    names = [str(label) for label in labels or range(class_count)]
    if len(names) != class_count:
        raise InputError(f"label_names must have {class_count} elements, got {len(names)}")
    return Classes.from_names(names)
