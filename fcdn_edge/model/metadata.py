"""The versioned JSON metadata in weights, checkpoints, exported models and benchmark results."""

from __future__ import annotations

import json
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from fcdn_edge.errors import InputError

# The keys under which a file stores the JSON text and its checksum.
METADATA_KEY = "fcdn_edge"
CHECKSUM_KEY = "fcdn_edge.sha256"

MetadataT = TypeVar("MetadataT")


def serialize_metadata(metadata: Any, version: int) -> str:
    """Return the dataclass `metadata` as a JSON object, with `version` under the key "format"."""
    content = TypeAdapter(type(metadata)).dump_python(metadata, mode="json")
    return json.dumps({"format": version, **content})


def parse_metadata(
    text: str, metadata_type: type[MetadataT], max_version: int, origin: object
) -> MetadataT:
    """Parse the output of `serialize_metadata`.

    Args:
        text: The JSON text.
        metadata_type: The dataclass to return. Fields that an earlier format version lacks take
            their defaults.
        max_version: The latest supported format version.
        origin: The file that `text` came from, for error messages.

    Raises:
        InputError: The text is malformed, a value is invalid, or the version is unsupported.
    """
    try:
        version = TypeAdapter(dict[str, Any]).validate_json(text).get("format")
        if version not in range(1, max_version + 1):
            raise InputError(
                f"it has format version {version}, and this fcdn-edge reads up to {max_version}",
                remedy="upgrade fcdn-edge",
            )
        return TypeAdapter(metadata_type).validate_json(text)
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"])) or "metadata"
        raise InputError(f"{origin} is damaged: {field_path}: {first_error['msg']}") from error
    except InputError as error:
        raise InputError(f"cannot use {origin}: {error.reason}", remedy=error.remedy) from error
