"""Tests of the kernel cache across processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# Segments one frame on one core, and prints the thread count and a checksum of the mask.
INFERENCE_SCRIPT = """
import logging, os, sys
import numpy
import fcdn_edge

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
logging.basicConfig(level="INFO")
segmenter = fcdn_edge.load(sys.argv[1], threads=9)
frame = numpy.indices((64, 96, 3), "u1").prod(0, "u1")
print(segmenter.base_backend.threads, segmenter(frame).sum())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires CPU affinity")
def test_kernels_are_cached_recompiled_if_corrupt_and_limited_by_affinity(small_model):
    def run_inference(cache_directory):
        """Return the script's standard output, and whether it compiled a kernel."""
        process = subprocess.run(
            [sys.executable, "-c", INFERENCE_SCRIPT, small_model],
            env={**os.environ, "FCDN_CACHE": cache_directory},
            capture_output=True,
            text=True,
            check=True,
        )
        return process.stdout, "Compiling" in process.stderr

    output, has_compiled = run_inference("cache")
    assert has_compiled
    assert output.startswith("1 ")
    assert run_inference("cache") == (output, False)
    cache_entry = next(Path("cache/kernels").iterdir())
    cache_entry.write_bytes(cache_entry.read_bytes()[:-9])
    assert run_inference("cache") == (output, True)
    assert run_inference("/dev/null/unwritable") == (output, True)
