"""Strict fakes of the CUDA driver and TensorRT, for testing the GPU backends without a GPU."""

from tests.fakes.cuda_driver import FakeDriver
from tests.fakes.tensorrt import create_tensorrt_module

__all__ = ["FakeDriver", "create_tensorrt_module"]
