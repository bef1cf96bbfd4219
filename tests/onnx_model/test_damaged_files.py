"""Tests that damaged and malicious files raise InputError, and never give a wrong result."""

import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import fcdn_edge
from fcdn_edge.data.class_list import read_class_list
from fcdn_edge.model.architecture_config import resolve_architecture
from fcdn_edge.model.metadata import CHECKSUM_KEY
from fcdn_edge.onnx_model.serialization import _compute_checksum, deserialize_model
from fcdn_edge.train.checkpoint import load_checkpoint
from tests.helpers import ROOT, get_cli_error

STORED_DIRECTORY = ROOT / "tests/stored/1"
FRAME = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)


def generate_corruptions(content, corruption_count):
    """Yield copies of `content` that are truncated, or have a bit flipped or 8 bytes set."""
    rng = np.random.default_rng(0)
    for offset in rng.integers(len(content), size=corruption_count):
        prefix = content[:offset]
        byte = content[offset]
        suffix = content[offset + 1 :]
        corruptions = [
            prefix,
            prefix + bytes([byte ^ 1 << rng.integers(8)]) + suffix,
            prefix + bytes([byte ^ 1 << rng.integers(8)]) + suffix,
            prefix + b"\xff" * 8 + suffix[7:],
        ]
        yield corruptions[rng.integers(len(corruptions))]


def read_checkpoint_values(path):
    run, state = load_checkpoint(path.parent)
    return run, [tensor.tolist() for tensor in state["network"].values()]


READERS = {
    "weights.safetensors": lambda path: fcdn_edge.load(path)(FRAME).tolist(),
    "model.onnx": lambda path: [
        fcdn_edge.load(path, backend)(FRAME).tolist() for backend in ("cpu", "onnxruntime")
    ],
    "checkpoint.pt": read_checkpoint_values,
}


def count_rejected_corruptions(path, corruption_count):
    """Return how many corruptions of `path` raise InputError. All others must read unchanged."""
    read_file = READERS[path.name]
    expected = read_file(path)
    rejected_count = 0
    for content in generate_corruptions(path.read_bytes(), corruption_count):
        path.write_bytes(content)
        try:
            assert read_file(path) == expected
        except fcdn_edge.InputError as error:
            assert "\n" not in str(error) and path.name in str(error)
            rejected_count += 1
    return rejected_count


@pytest.mark.parametrize("filename", READERS)
def test_damaged_file_is_rejected_or_gives_the_original_result(run_with_memory_limit, filename):
    path = Path(shutil.copy(STORED_DIRECTORY / filename, ".")).resolve()
    assert run_with_memory_limit(count_rejected_corruptions, path, 400) > 200


def count_readable_corruptions(path, read_file, corruption_count):
    readable_count = 0
    for content in generate_corruptions(path.read_bytes(), corruption_count):
        path.write_bytes(content)
        with suppress(fcdn_edge.InputError):
            readable_count += bool(read_file(path))
    return readable_count


@pytest.mark.parametrize(
    "read_file, text",
    [
        (read_class_list, 'id,name,r,g,b\n0,"dry ground",0,0,0\n1,crop,200,0,0\n255,void,9,9,9\n'),
        (resolve_architecture, "growth = [8, 16]\nblocks = [0]\nbottleneck = 2\nstride = 2\n"),
    ],
)
def test_damaged_text_is_parsed_or_rejected(run_with_memory_limit, tmp_path, read_file, text):
    path = tmp_path / "text"
    path.write_text(text)
    assert 0 < run_with_memory_limit(count_readable_corruptions, path, read_file, 500) < 500


def test_small_file_with_a_huge_broadcast_tensor_is_rejected():
    torch.save({"firstconv.weight": torch.zeros(1).half().expand(10**6, 10**6)}, "weights.pth")
    error = get_cli_error("export", "weights.pth", "--fp32")
    assert "at most 100,000,000 tensor elements" in error


def test_zip_bomb_is_rejected():
    torch.save({"firstconv.weight": torch.zeros(10**6)}, "weights.pth")
    with (
        zipfile.ZipFile("weights.pth") as uncompressed,
        zipfile.ZipFile("compressed", "w", zipfile.ZIP_DEFLATED) as compressed,
    ):
        for name in uncompressed.namelist():
            compressed.writestr(name, uncompressed.read(name))
    assert "damaged" in get_cli_error("export", "compressed", "--fp32")


def test_model_with_external_data_is_rejected_despite_a_valid_checksum(small_model):
    proto = onnx.load(small_model)
    proto.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    proto.graph.initializer[0].external_data.add(key="location", value="secret")
    properties = {entry.key: entry.value for entry in proto.metadata_props}
    properties[CHECKSUM_KEY] = _compute_checksum(proto, properties)
    onnx.helper.set_model_props(proto, properties)
    with pytest.raises(fcdn_edge.InputError, match="external data, which fcdn-export never writes"):
        deserialize_model(proto.SerializeToString(), "model")
