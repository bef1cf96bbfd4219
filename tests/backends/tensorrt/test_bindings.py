"""Tests that the names which the fake TensorRT defines exist in NVIDIA's real bindings."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import require_program


def build_stub_libraries(extension_path, major_version):
    """Compile stubs of the libraries that the bindings link to, so that they can be imported."""
    command = [require_program("nm"), "-Du", extension_path]
    undefined_symbols = subprocess.run(command, capture_output=True, text=True).stdout.split()
    source = "".join(
        f"int {symbol}() {{ return 0; }}"
        for symbol in undefined_symbols
        if symbol.startswith(("create", "get", "initLib")) and "@" not in symbol
    )
    for name in ("nvinfer", "nvonnxparser", "nvinfer_plugin"):
        library_name = f"lib{name}.so.{major_version}"
        command = [require_program("gcc"), "-shared", "-xc", "-", "-o", library_name]
        subprocess.run(command, input=source, text=True, check=True)


def list_used_names(version):
    """Return the dotted names that the package uses, which are the fake module's public names."""
    pytest.importorskip("cuda.bindings")
    from tests import fakes

    module = fakes.create_tensorrt_module(None, version)
    classes = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    member_names = [
        f"{name}.{member}"
        for name, cls in classes.items()
        for member in {*vars(cls), *getattr(cls, "__members__", ())}
        if not member.startswith("_")
    ]
    return [
        *classes,
        *member_names,
        "ILogger.Severity.ERROR",
        "ILogger.log",
        "IProgressMonitor.phase_start",
        "IProgressMonitor.step_complete",
    ]


@pytest.mark.parametrize("version", ["10.3", "10.16", "11.4"])
def test_every_used_name_exists_in_the_real_bindings(version):
    bindings_directory = os.environ.get("FCDN_TENSORRT_BINDINGS", "none")
    extension_path = Path(bindings_directory, version, "tensorrt_bindings/tensorrt.so")
    if not extension_path.exists():
        pytest.skip("FCDN_TENSORRT_BINDINGS is not set")
    build_stub_libraries(extension_path, version.partition(".")[0])
    names = list_used_names(version)
    assert len(names) > 40
    code = f"import operator, tensorrt; operator.attrgetter(*{names})(tensorrt)"
    environment = {**os.environ, "LD_LIBRARY_PATH": ".", "PYTHONPATH": str(extension_path.parent)}
    process = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
