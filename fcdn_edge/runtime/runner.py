"""The base class of Segmenter and Classifier, which owns a model and its backends."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from fcdn_edge.backends.base import Backend
from fcdn_edge.backends.pool import BackendPool
from fcdn_edge.model.resolver import check_task
from fcdn_edge.onnx_model.serialization import Model
from fcdn_edge.types import Task

if TYPE_CHECKING:
    from typing_extensions import Self


class Runner:
    """A model on a pool of backends. Use it as a context manager to free GPU memory promptly.

    Attributes:
        task: The task of the models that the subclass runs.
        model: The loaded model.
        backends: The pool of backends, by input size.
        classes: The model's classes, in index order.
        size: The model's base size.
        precision: "fp32", "fp16" or "int8".

    Raises:
        InputError: `model` is for another task.
    """

    task: ClassVar[Task]

    def __init__(self, model: Model, backends: BackendPool) -> None:
        self.model = model
        self.backends = backends
        self.classes = model.metadata.classes
        self.size = model.metadata.size
        self.precision = model.metadata.precision
        self.require_task(self.task)

    @property
    def backend(self) -> str:
        """The backend's name. If "auto" is unresolved, reading this opens one at the base size."""
        if self.backends.name == "auto":
            self.backends.prepare_backend(self.size)
        return self.backends.name

    @property
    def base_backend(self) -> Backend:
        """The backend at the base size, for measurements. Calls at other sizes can close it."""
        with self.backends.acquire_backend(self.size) as backend:
            return backend

    def require_task(self, task: Task) -> None:
        """Raise InputError unless the model is for `task`."""
        check_task("the model", self.model.metadata.task, task)

    def close(self) -> None:
        """Release the backends' threads and device memory. Later calls raise FcdnError."""
        self.backends.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
