"""Resolution of the `--model` option, a name or a TOML file, to an architecture."""

from __future__ import annotations

from dataclasses import fields
from pathlib import Path

import tomli
from pydantic import TypeAdapter, ValidationError

from fcdn_edge.errors import InputError
from fcdn_edge.model.architecture import ARCHITECTURES, Architecture
from fcdn_edge.model.classifiers import CLASSIFIERS, DenseNet, MultiScaleDenseNet
from fcdn_edge.model.resolver import check_task
from fcdn_edge.model.weights import AnyArchitecture
from fcdn_edge.types import Task
from fcdn_edge.utils.files import PathLike

MAX_CONFIG_BYTES = 1 << 16
_CLASSIFIER_TYPES: dict[str, type[AnyArchitecture]] = {
    "densenet": DenseNet,
    "msdnet": MultiScaleDenseNet,
}


def resolve_architecture(model: PathLike, task: Task | None = None) -> AnyArchitecture:
    """Return the architecture that `model` specifies.

    Args:
        model: A key of `ARCHITECTURES` or `CLASSIFIERS`, or the path of a TOML file of an
            architecture's fields. Only a classifier's file has the field `family`.
        task: The task that the architecture must be for, or None for any.

    Raises:
        InputError: `model` is neither, or is for another task, or the file has an unknown,
            missing or invalid field.
    """
    architectures: dict[str, AnyArchitecture] = {**ARCHITECTURES, **CLASSIFIERS}
    path = Path(model)
    if isinstance(model, str) and model in architectures:
        architecture = architectures[model]
    elif path.is_file() and path.stat().st_size <= MAX_CONFIG_BYTES:
        architecture = _read_architecture(path)
    else:
        names = [name for name, entry in architectures.items() if task in (None, entry.task)]
        raise InputError(
            f"--model must be one of {', '.join(names)} or a TOML file of up to 64 KiB, got {path}",
            remedy="to start from existing weights, use --init",
        )
    check_task(model, architecture.task, task)
    return architecture


def _get_architecture_type(family: object) -> type[AnyArchitecture]:
    if family is None:
        return Architecture
    if str(family) not in _CLASSIFIER_TYPES:
        raise InputError(
            f"family must be {' or '.join(map(repr, _CLASSIFIER_TYPES))}, got {family!r}",
            remedy="omit it for a segmentation network",
        )
    return _CLASSIFIER_TYPES[str(family)]


def _read_architecture(path: Path) -> AnyArchitecture:
    try:
        config = tomli.loads(path.read_text("utf-8-sig"))
        architecture_type = _get_architecture_type(config.get("family"))
        field_names = [field.name for field in fields(architecture_type)]
        if unknown_names := sorted(config.keys() - field_names):
            raise InputError(
                f"unknown field {unknown_names[0]!r}",
                remedy=f"the fields are {', '.join(field_names)}",
            )
        return TypeAdapter(architecture_type).validate_python(config)
    except (UnicodeDecodeError, tomli.TOMLDecodeError) as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}") from error
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InputError(f"{path}: {first_error['loc'][0]}: {first_error['msg']}") from error
    except InputError as error:
        raise InputError(f"{path}: {error.reason}", remedy=error.remedy) from error
