"""The `cuda` backend: fused INT8 kernels for NVIDIA GPUs, written in Triton."""

from packaging.version import Version

from fcdn_edge.errors import InputError, format_install_command, require_module

MIN_TRITON_VERSION = "3.6"


def require_triton() -> str:
    """Return the version of Triton. The one that PyTorch installs can be too old.

    Raises:
        InputError: Triton is missing, cannot be imported, or is older than MIN_TRITON_VERSION.
    """
    require_module("triton", "the cuda backend", "cuda")
    requirement = f"triton>={MIN_TRITON_VERSION}"
    try:
        from triton import __version__ as version
    except (ImportError, OSError) as error:
        raise InputError(
            f"Triton cannot be imported ({error})",
            remedy=format_install_command("--force-reinstall", requirement),
        ) from error
    # Comparing `release` accepts development builds of the minimum version.
    if Version(version).release < Version(MIN_TRITON_VERSION).release:
        raise InputError(f"Triton {version} is too old", remedy=format_install_command(requirement))
    return str(version)
