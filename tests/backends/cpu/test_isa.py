"""Tests of instruction set detection."""

from types import SimpleNamespace

import pytest

import fcdn_edge
from fcdn_edge.backends.cpu import isa

# The values of (AT_HWCAP, AT_HWCAP2) that QEMU reports for these CPUs.
QEMU_MAX_HWCAPS = (0xECFFFFFB, 0x7F877FFF)
CORTEX_A76_HWCAPS = (0x119FFB, 0)
CORTEX_A72_HWCAPS = (0x8FB, 0)


@pytest.mark.parametrize(
    "hwcaps, expected_names",
    [
        (QEMU_MAX_HWCAPS, ["i8mm", "sdot"]),
        (CORTEX_A76_HWCAPS, ["sdot"]),
        (CORTEX_A72_HWCAPS, []),
    ],
)
def test_arm_linux_supports_the_isas_that_hwcaps_report(monkeypatch, hwcaps, expected_names):
    monkeypatch.setattr(isa.platform, "machine", lambda: "aarch64")
    fake_libc = SimpleNamespace(getauxval={16: hwcaps[0], 26: hwcaps[1]}.get)
    monkeypatch.setattr(isa.ctypes, "CDLL", lambda _: fake_libc)
    supported_isas = isa.list_supported_isas.__wrapped__()
    assert [supported_isa.name for supported_isa in supported_isas] == expected_names


def test_unsupported_cpu_falls_back_to_onnx_runtime(monkeypatch, small_model):
    monkeypatch.setattr(isa, "list_supported_isas", tuple)
    assert fcdn_edge.load(small_model).backend == "onnxruntime"
    with pytest.raises(fcdn_edge.InputError, match="--backend onnxruntime"):
        fcdn_edge.load(small_model, "cpu")
