"""A pool that opens a bounded number of backends, one per input size and extra output."""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TypeVar

import numpy as np

from fcdn_edge.backends.base import Backend, Outputs
from fcdn_edge.backends.outputs import TASKS
from fcdn_edge.backends.registry import BACKENDS
from fcdn_edge.backends.selection import check_backend_options, open_backend, resolve_backend_name
from fcdn_edge.errors import FcdnError
from fcdn_edge.ir.plan import ExtraOutput
from fcdn_edge.onnx_model.serialization import Model
from fcdn_edge.types import Size
from fcdn_edge.utils.concurrency import defer_exception, map_concurrently
from fcdn_edge.utils.timing import StageTimer

Item = TypeVar("Item")
Output = TypeVar("Output")
_Key = tuple[Size, ExtraOutput | None]

OPEN_STAGE = "open"  # the StageTimer stage that holds the time spent opening backends
# A backend runs up to two calls at once, and a third thread converts and resizes meanwhile.
WORKER_COUNT = 3
# More than the items that `map_items` has in flight, so none of their backends is evicted.
MAX_OPEN_BACKENDS = WORKER_COUNT + 3


class BackendPool:
    """A thread-safe cache of backends, which evicts the least recently used.

    Each input size and extra output has its own backend, so a mask alone costs nothing more.

    Args:
        model: The model, which is resized for each backend.
        open_backend: `open_backend(model, name)` returns a backend at `model.metadata.size`.
        name: The backend's name. "auto" is replaced with the name of the first backend that
            opens, which then applies to all later sizes.
        batch_size: The maximum number of images per `infer_batch` call.
    """

    def __init__(
        self,
        model: Model,
        open_backend: Callable[[Model, str], Backend],
        name: str,
        batch_size: int = 1,
    ) -> None:
        self.model = model
        self.name = name
        self.batch_size = batch_size
        self._open_backend = open_backend
        self._backends: OrderedDict[_Key, Backend] = OrderedDict()
        self._reference_counts: Counter[Backend] = Counter()  # the cache's own, and each caller's
        self._call_semaphore: threading.Semaphore | None = None
        self._is_closed = False
        self._state_lock = threading.Lock()
        # Separate from `_state_lock`, so that a slow build does not block calls at other sizes.
        self._open_lock = threading.Lock()

    @contextmanager
    def acquire_backend(
        self, size: Size, extra_output: ExtraOutput | None = None
    ) -> Iterator[Backend]:
        """Yield the backend for `size` and `extra_output`, which stays open during the block.

        Raises:
            FcdnError: The pool is closed, or the backend failed to open.
        """
        key = (size, extra_output)
        backend = self._retain_cached(key) or self._open_and_retain(key)
        try:
            yield backend
        finally:
            self._release_backend(backend)

    def prepare_backend(self, size: Size, extra_output: ExtraOutput | None = None) -> None:
        """Open the backend for `size` and `extra_output` on this thread, unless it is open."""
        with self.acquire_backend(size, extra_output):
            pass

    def infer_batch(self, images: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the mask of each image, or a classifier's logits. See `compute_outputs`."""
        name = TASKS[self.model.metadata.task].main_output
        return [outputs[name] for outputs in self.compute_outputs(images, StageTimer())]

    def compute_outputs(
        self,
        images: Sequence[np.ndarray],
        timer: StageTimer,
        extra_output: ExtraOutput | None = None,
    ) -> list[Outputs]:
        """Return the result of `Backend.infer` for each image.

        Args:
            images: At most `batch_size` uint8 RGB [height, width, 3] arrays of one input size.
            timer: Receives the inference time, as the stage "network".
            extra_output: The output to compute in addition to the mask.
        """
        with self.acquire_backend(Size.from_image(images[0]), extra_output) as backend:
            assert self._call_semaphore
            with self._call_semaphore, timer.measure_stage("network"):
                return backend.infer_batch(images)

    def map_items(
        self,
        function: Callable[[Item], Output],
        items: Iterable[Item],
        get_size: Callable[[Item], Size],
        worker_count: int = WORKER_COUNT,
        timer: StageTimer | None = None,
        extra_output: ExtraOutput | None = None,
    ) -> Generator[Output]:
        """Yield `function(item)` in order, computed on `worker_count` threads.

        The backend for `get_size(item)` and `extra_output` is opened first, on the consuming
        thread: Python delivers signals only to the main thread, so Ctrl-C could not stop a build on
        a worker. `timer` receives that time as OPEN_STAGE. If `items` or a backend's opening raises
        an exception, the outputs of all earlier items are yielded first.
        """

        def prepare_items() -> Iterator[Item]:
            for item in items:
                with (timer or StageTimer()).measure_stage(OPEN_STAGE):
                    self.prepare_backend(get_size(item), extra_output)
                yield item

        with (
            defer_exception(prepare_items()) as prepared_items,
            closing(map_concurrently(function, prepared_items, worker_count)) as outputs,
        ):
            yield from outputs

    def close(self) -> None:
        """Close every backend. One that is in use closes when its last call returns."""
        with self._state_lock:
            self._is_closed = True
            backends = list(self._backends.values())
            self._backends.clear()
        with ExitStack() as stack:
            for backend in backends:
                stack.callback(self._release_backend, backend)

    def _retain_cached(self, key: _Key) -> Backend | None:
        with self._state_lock:
            if self._is_closed:
                raise FcdnError("this model is closed")
            if backend := self._backends.get(key):
                self._backends.move_to_end(key)
                self._reference_counts[backend] += 1
            return backend

    def _open_and_retain(self, key: _Key) -> Backend:
        size, extra_output = key
        with self._open_lock:
            if backend := self._retain_cached(key):  # another thread opened it meanwhile
                return backend
            with self._state_lock:
                by_output = {name: backend for (_, name), backend in self._backends.items()}
                latest_backend = by_output.get(extra_output)
                is_full = len(self._backends) == MAX_OPEN_BACKENDS
                evicted = self._backends.popitem(last=False)[1] if is_full else None
            if evicted:
                self._release_backend(evicted)
            clone = latest_backend.clone_at_size(size) if latest_backend else None
            backend = clone or self._open_backend(
                self.model.with_size(size).with_extra_output(extra_output), self.name
            )
            self.name = backend.name
            self._call_semaphore = self._call_semaphore or threading.Semaphore(
                backend.max_concurrency
            )
            with self._state_lock:
                self._reference_counts[backend] += 1
                if not self._is_closed:
                    self._backends[key] = backend
                    self._reference_counts[backend] += 1
            return backend

    def _release_backend(self, backend: Backend) -> None:
        with self._state_lock:
            self._reference_counts[backend] -= 1
            if self._reference_counts[backend]:
                return
            del self._reference_counts[backend]
        backend.close()


def open_backend_pool(
    model: Model, name: str = "auto", threads: int | None = None, batch: int = 1
) -> BackendPool:
    """Return a pool of the backend `name`. The arguments are those of `open_backend`.

    A model that keeps the aspect ratio may never run at its base size, so nothing is built for
    that size, unless the backend creates its other sizes by cloning.

    Raises:
        InputError: An argument is invalid, or the backend cannot run `model` on this machine.
    """
    check_backend_options(model, name, threads, batch)
    name = resolve_backend_name(model, name)
    pool = BackendPool(model, partial(open_backend, threads=threads, batch=batch), name, batch)
    spec = BACKENDS.get(name)  # None for "auto"
    if not model.metadata.keep_aspect_ratio or (spec and spec.supports_cloning):
        pool.prepare_backend(model.metadata.size)
    elif spec and spec.check_requirements:
        spec.check_requirements(model, batch)
    return pool
