"""The manual, the public names, start-up imports, and files from earlier releases."""

import ast
import importlib
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fcdn_edge
from fcdn_edge import errors
from fcdn_edge.synthetic.scene import write_dataset
from fcdn_edge.types import Size
from tests.conftest import selects_only_gpu_tests
from tests.helpers import ROOT, get_script_path, run_cli

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
COMMANDS = ["train", "export", "run", "eval", "bench", "doctor"]
STORED = ROOT / "tests/stored"


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_readmes_commands_and_python_run():
    run_cli("run", "--demo", "--frames", 3, "-o", "dashcam.mp4")
    lines = [
        x
        for block in find_code_blocks(ROOT / "README.md", "sh")
        for x in block.splitlines()
        if x.startswith("fcdn-")
    ]
    for line in lines:
        name, *arguments = shlex.split(line, comments=True)
        run_cli(name.removeprefix("fcdn-"), *arguments)
    for block in find_code_blocks(ROOT / "README.md", "python"):
        exec(block, {})
    assert len(lines) >= 2 and Path("model.onnx").exists()


def find_options(text):
    return set(re.findall(r"--[\w-]+", text))


def find_anchors(markdown):
    """Return the anchors that GitHub generates for the headings in `markdown`."""
    prose = re.sub(r"```.*?```", "", markdown, flags=re.DOTALL)
    headings = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_unknown_options(markdown):
    unknown_options = set()
    for name, arguments in re.findall(rf"fcdn-({'|'.join(COMMANDS)}) ([^`\n|]*)", markdown):
        option_list = run_cli(name, "--help").stdout.partition("Options:")[2]
        unknown_options |= find_options(arguments) - find_options(option_list)
    return unknown_options


def find_broken_links(page):
    broken_links = []
    for link in re.findall(r"\]\((?!http)([^)]+)", page.read_text()):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        if not target.exists() or (anchor and anchor not in find_anchors(target.read_text())):
            broken_links.append(link)
    return broken_links


def test_documented_options_and_links_exist():
    assert all("Examples:" in run_cli(name, "--help").stdout for name in COMMANDS)
    for page in PAGES:
        assert find_unknown_options(page.read_text()) == set(), page
        assert find_broken_links(page) == [], page


def test_the_docs_checks_reject_option_prefixes_and_missing_anchors():
    assert find_unknown_options("`fcdn-export --cal a --calib b`") == {"--cal"}
    page = Path("page.md")
    page.write_text(
        "# The `cuda` backend\n```sh\n# comment\n```\n"
        "[a](#the-cuda-backend) [b](page.md#the-cuda) [c](#comment) [d](other.md) [e](page.md)"
    )
    assert find_broken_links(page) == ["page.md#the-cuda", "#comment", "other.md"]


def test_the_gpu_is_used_for_every_expression_that_selects_only_gpu_tests():
    assert all(map(selects_only_gpu_tests, ["gpu", "gpu and not slow", "slow and (gpu)"]))
    assert not any(map(selects_only_gpu_tests, ["", "not gpu", "not slow", "gpu or slow"]))


def test_every_module_compiles_and_imports():
    """`make test-python310` runs this without the extras, so their modules may be missing."""
    modules = list(pkgutil.walk_packages(fcdn_edge.__path__, "fcdn_edge."))
    assert len(modules) > 50
    for module in modules:
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            assert error.name in {"matplotlib", "torch", "triton"}, module.name


@pytest.mark.parametrize(
    "has_pip, expected",
    [
        (True, [sys.executable, "-m", "pip", "install", ".[train]"]),
        (False, ["uv", "pip", "install", ".[train]", "--python", sys.executable]),
    ],
    ids=["pip", "uv"],
)
def test_a_missing_extra_names_the_installer_of_this_environment(monkeypatch, has_pip, expected):
    monkeypatch.setattr(errors, "find_spec", {"pip": has_pip or None}.get)
    with pytest.raises(errors.InputError, match="training needs torch") as raised:
        errors.require_module("torch", "training")
    assert shlex.split(str(raised.value).rpartition(": ")[2]) == expected


def test_help_imports_nothing_heavy():
    modules = "".join(
        f"import fcdn_edge.cli.{path.stem}; " for path in ROOT.glob("fcdn_edge/cli/[a-z]*.py")
    )
    code = modules + "import sys; print({'numpy', 'torch', 'onnx', 'av', 'cv2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("line", ["doctor", "run --demo --frames 1 --fp32 --size 64x64"])
def test_onnx_runtimes_telemetry_never_starts(line):
    """It would first store a device identifier in the home directory. `CI` would hide that."""
    name, *arguments = line.split()
    (home := Path("home").resolve()).mkdir()
    environment = {"HOME": str(home), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([get_script_path(name), *arguments], env=environment, check=True)
    assert not list(home.rglob("Microsoft"))


def test_every_public_name_is_documented():
    manual = (ROOT / "docs/python.md").read_text()
    assert all(getattr(fcdn_edge, name).__doc__ and name in manual for name in fcdn_edge.__all__)


@pytest.mark.parametrize(
    "name, backend",
    [("weights.safetensors", "cpu"), ("model.onnx", "cpu"), ("model.onnx", "onnxruntime")],
)
@pytest.mark.parametrize("version", ["1", "2"])
def test_files_of_every_format_still_give_their_masks(version, name, backend):
    stored = np.load(STORED / version / "expected.npz")
    segmenter = fcdn_edge.load(STORED / version / name, backend, precision="int8")
    assert (segmenter(stored["frame"]) == stored["mask"]).mean() > 0.99


@pytest.mark.parametrize(
    "path, backend",
    [("3/weights.safetensors", "auto"), ("6/model.onnx", "cpu"), ("6/model.onnx", "onnxruntime")],
)
def test_stored_classifiers_still_give_their_logits(path, backend):
    """The expected logits are PyTorch's, for the last exit, which this frame takes."""
    stored = np.load(STORED / "6/expected.npz")
    logits = fcdn_edge.load(STORED / path, backend)(stored["frame"]).logits
    np.testing.assert_allclose(logits, stored["logits"], atol=0.05 * np.ptp(stored["logits"]))


@pytest.mark.parametrize("version, min_accuracy", [("1", 70), ("2", 55), ("3", 55)])
def test_checkpoints_of_every_format_still_resume(tmp_path, version, min_accuracy):
    write_dataset(tmp_path / "data", {"train": 8, "val": 4}, Size(64, 48))
    Path("run").mkdir()
    shutil.copy(STORED / version / "checkpoint.pt", "run")
    result = fcdn_edge.resume_training("run", data="data")
    assert result.crops >= 800 and result.validation.pixel_accuracy > min_accuracy


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda x: x.stem)
def test_benchmarks_import_only_names_that_exist(path):
    """The scripts are parsed and not run, because they need the peers and many minutes."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fcdn_edge"):
            if ".cuda" in node.module:
                pytest.importorskip("triton")
            names = [x.name for x in node.names]
            module = __import__(node.module, fromlist=names)
            assert [name for name in names if not hasattr(module, name)] == []
