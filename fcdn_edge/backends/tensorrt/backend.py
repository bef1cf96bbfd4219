"""The backend that runs an ONNX model as a TensorRT engine."""

from __future__ import annotations

import json
import logging
from typing import Any

import numpy as np

from fcdn_edge.backends.nvidia.base import GpuBackend
from fcdn_edge.backends.tensorrt.builder import TensorRtBuilder
from fcdn_edge.backends.tensorrt.layers import EngineLayers, classify_layers
from fcdn_edge.errors import FcdnError
from fcdn_edge.onnx_model.serialization import Model

log = logging.getLogger(__name__)


class TensorRtBackend(GpuBackend):
    """Runs `model` with TensorRT. The engine is built at first use, and then read from the cache.

    Attributes:
        model: The model that the engine was built from.
        tensorrt: The builder, which holds the imported TensorRT module.
        serialized_engine: The engine in TensorRT's own format, with no added header.

    Raises:
        InputError: TensorRT or the GPU is not usable.
        FcdnError: The engine cannot be built or loaded.
    """

    name = "tensorrt"

    def __init__(self, model: Model) -> None:
        self.model = model
        self.tensorrt = TensorRtBuilder()
        # The only references to the runtime, engine and execution context. They must be destroyed
        # in reverse order of creation, and before the device memory that they point to is freed.
        self._objects: dict[str, Any] = {}
        metadata = model.metadata
        super().__init__(
            metadata.size,
            extra_output=model.extra_output,
            class_count=len(metadata.classes),
            task=metadata.task,
            has_early_exits=bool(metadata.exit_thresholds),
        )

    def _build_network(self) -> None:
        # Python runs signal handlers on the main thread only, so a build there can be canceled.
        # TensorRT finds the same primary context by itself, and nothing else uses it meanwhile.
        self.serialized_engine = self._get_serialized_engine(rebuild=False)

    def _get_serialized_engine(self, rebuild: bool) -> bytes:
        arch = self.tensorrt.select_arch(self.gpu.capability)
        return self.tensorrt.get_serialized_engine(self.model, self.gpu.label, arch, rebuild)

    def _load_network(self) -> None:
        tensorrt = self.tensorrt
        metadata = self.model.metadata
        if metadata.logits and "logits" not in self._output_buffers:
            logit_count = len(metadata.classes) * self.size.height * self.size.width
            byte_count = logit_count * np.dtype(np.float32).itemsize
            self._output_buffers["logits"] = self._allocate_buffer(byte_count)

        self._register_object("runtime", tensorrt.api.Runtime(tensorrt.logger))
        if metadata.dla_core is not None:
            self._objects["runtime"].DLA_core = metadata.dla_core
        try:
            self._deserialize_engine()
        except FcdnError as error:
            log.info("%s\nThe cached engine is stale, so it is rebuilt", error)
            self.serialized_engine = self._get_serialized_engine(rebuild=True)
            self._deserialize_engine()
        self._engine_json = (
            self._objects["engine"]
            .create_engine_inspector()
            .get_engine_information(tensorrt.api.LayerInformationFormat.JSON)
        )
        self._register_object("context", self._objects["engine"].create_execution_context())
        for name, buffer in {"image": self._input_buffer, **self._output_buffers}.items():
            if not self._objects["context"].set_tensor_address(name, buffer.address):
                raise self._create_error(f"set the address of the tensor {name!r}")

    def _deserialize_engine(self) -> None:
        self._register_object(
            "engine", self._objects["runtime"].deserialize_cuda_engine(self.serialized_engine)
        )

    def _register_object(self, name: str, tensorrt_object: Any) -> None:
        """Keep `tensorrt_object` alive until `close`. TensorRT returns None for a failure."""
        if tensorrt_object is None:
            raise self._create_error(f"create the {name}")
        self._objects[name] = tensorrt_object
        self.gpu.resources.callback(self._objects.pop, name)

    def _create_error(self, action: str) -> FcdnError:
        return FcdnError(f"{self.tensorrt.label} could not {action}: {self.tensorrt.pop_errors()}")

    def _enqueue_network(self, stream: int) -> None:
        if not self._objects["context"].execute_async_v3(stream):
            raise self._create_error("run the engine")

    def inspect_layers(self) -> EngineLayers:
        """Return the engine's layer names by category, omitting constants and no-ops."""
        return classify_layers(json.loads(self._engine_json)["Layers"])
