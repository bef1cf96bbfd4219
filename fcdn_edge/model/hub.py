"""Downloads from the Hugging Face Hub, into `huggingface_hub`'s own cache."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path

from fcdn_edge.errors import InputError, require_module

HUB_PREFIX = "hf:"
# timm's repositories do not name ImageNet's classes. This one's configuration does.
IMAGENET_NAMES_REPOSITORY = "microsoft/resnet-50"
CONFIG_FILE_NAME = "config.json"


@cache  # each call otherwise asks the server whether the cached file is current
def download_hub_file(repository: str, file_name: str) -> Path:
    """Return the cached copy of `file_name` in `repository`, which is "OWNER/NAME".

    Raises:
        InputError: `huggingface_hub` is not installed, or the file is not available.
    """
    source = HUB_PREFIX + repository
    require_module("huggingface_hub", f"downloading {source}", "hub")
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, file_name))
    except errors.HFValidationError as error:
        raise InputError(f"a repository must be {HUB_PREFIX}OWNER/NAME, got {source!r}") from error
    except errors.LocalEntryNotFoundError as error:
        raise InputError(
            f"cannot download {file_name} of {source}, and it is not cached",
            remedy="check the name, the network connection and HF_HUB_OFFLINE, or pass a file",
        ) from error
    except errors.EntryNotFoundError as error:
        raise InputError(f"{source} does not exist, or has no {file_name}") from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{source} does not exist, or is private or gated",
            remedy="check the name, or set HF_TOKEN",
        ) from error
    except Exception as error:  # the HTTP client's exceptions differ between releases
        raise InputError(f"cannot download {file_name} of {source}: {error}") from error


def download_imagenet_names() -> list[str]:
    """Return the first synonym of each of ImageNet's 1,000 classes, in the order of the outputs."""
    path = download_hub_file(IMAGENET_NAMES_REPOSITORY, CONFIG_FILE_NAME)
    labels = json.loads(path.read_bytes())["id2label"]
    return [labels[str(index)].split(",")[0] for index in range(len(labels))]
