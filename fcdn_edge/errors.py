"""Exceptions that commands report as one message, each with its exit status."""

import re
import shlex
import sys
from importlib.util import find_spec
from typing import Any

# `pathlib.Path` collapses "://" to ":/". A scheme of one letter is a Windows drive. The optional
# group matches a password that contains spaces.
_URL_PATTERN = re.compile(
    r"(?P<scheme>[a-zA-Z][a-zA-Z\d]+):(?://?|\\)"
    r"(?P<remainder>(?:[^\s/:]*:[^\n@]*@)?\S*?)(?=[.,:;)'\"]*(?:\s|$))"
)
_HOST_PATTERN = re.compile(r"(?:[^/\\?#]*@)?(?P<host>[^/\\?#@]*)(?P<path>[^@]*)")
# Apart from MemoryError, these libraries' exception types do not identify a failed allocation.
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"Insufficient memory"  # OpenCV
    r"|Failed to allocate memory"  # ONNX Runtime
    r"|can't allocate memory|not enough memory|out of memory"  # PyTorch
    r"|bad_alloc|bad allocation"  # the C++ runtime
    r"|Cannot allocate memory"  # ENOMEM
)


class FcdnError(Exception):
    """An operation started and could not finish. This is the base of the package's exceptions.

    `str(error)` is "reason; remedy", or the reason alone if there is no remedy. Both are passed
    through `redact_urls`, so a message can name any argument without disclosing a password.

    Attributes:
        reason: What failed.
        remedy: What the user can do about it, or None.
        exit_status: The exit status of a command that fails with this error.
    """

    exit_status = 1

    def __init__(self, reason: str = "", *, remedy: str | None = None) -> None:
        self.reason = redact_urls(reason)
        self.remedy = remedy and redact_urls(remedy)
        super().__init__(f"{self.reason}; {self.remedy}" if remedy else self.reason)


class InputError(FcdnError):
    """A file, an option or the installation is not usable."""

    exit_status = 2


class AccuracyError(FcdnError):
    """An export lost more IoU than its bound allows. `result` holds the measured scores."""

    exit_status = 3

    def __init__(self, reason: str, result: Any = None, *, remedy: str | None = None) -> None:
        super().__init__(reason, remedy=remedy)
        self.result = result


def redact_urls(text: str) -> str:
    """Return `text` with only the scheme and host of each URL.

    Servers and cameras take passwords in the userinfo, the path or the query.
    """

    def redact_url(url_match: re.Match[str]) -> str:
        host_match = _HOST_PATTERN.fullmatch(url_match["remainder"])
        if not host_match:  # An "@" follows a delimiter, so the host may be part of a password.
            return f"{url_match['scheme']}://..."
        path = host_match["path"] if host_match["path"] in ("", "/") else "/..."
        return f"{url_match['scheme']}://{host_match['host']}{path}"

    return _URL_PATTERN.sub(redact_url, text)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error`, or an exception that it was raised from, is a failed allocation."""
    if error is None:
        return False
    is_library_error = not isinstance(error, FcdnError)
    return (
        isinstance(error, MemoryError)
        or (is_library_error and bool(_OUT_OF_MEMORY_PATTERN.search(str(error))))
        or is_out_of_memory(error.__cause__)
    )


def format_install_command(*arguments: str) -> str:
    """Return the shell command that passes `arguments` to this environment's package installer.

    An environment that uv created, as `uv tool install` does, has no pip.
    """
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
    return shlex.join(["uv", "pip", "install", *arguments, "--python", sys.executable])


def require_module(module: str, purpose: str, extra: str = "train") -> None:
    """Raise InputError, with installation instructions, unless `module` is installed.

    Args:
        module: The import name of an optional dependency.
        purpose: The feature that needs the module. It starts the error message.
        extra: The extra of fcdn-edge that installs the module.
    """
    if find_spec(module) is None:
        raise InputError(
            f"{purpose} needs {module}",
            remedy=f"install fcdn-edge from its wheel or git URL with the {extra} extra, "
            f"or run in a clone: {format_install_command(f'.[{extra}]')}",
        )
