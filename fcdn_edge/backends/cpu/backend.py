"""The `cpu` backend, which runs a quantized plan with the fused kernels."""

from __future__ import annotations

import copy
import ctypes
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil

from fcdn_edge.backends.base import Backend, Outputs
from fcdn_edge.backends.cpu.compiler import load_functions
from fcdn_edge.backends.cpu.isa import Isa, select_isa
from fcdn_edge.backends.cpu.kernel import build_kernel_module
from fcdn_edge.backends.cpu.partitioning import Partitioner
from fcdn_edge.backends.cpu.schedule import build_driver_module, build_schedule
from fcdn_edge.backends.cpu.workspace import WORKSPACE_TYPES, Workspace
from fcdn_edge.errors import InputError
from fcdn_edge.ir.plan import (
    ExtraOutput,
    Plan,
    count_level_channels,
    get_level_size,
    get_plan_task,
)
from fcdn_edge.ir.validation import check_integer_plan
from fcdn_edge.types import Size
from fcdn_edge.utils.concurrency import count_usable_cores


def _validate_size(plan: Plan, size: Size) -> None:
    size.validate()
    required_bytes = sum(
        math.prod(get_level_size(size, level)) * channel_count
        for level, channel_count in count_level_channels(plan).items()
    )
    total_bytes = psutil.virtual_memory().total
    if required_bytes > total_bytes:
        raise InputError(
            f"the network requires {required_bytes / 1e9:.1f} GB of memory at size {size}, "
            f"but this machine has {total_bytes / 1e9:.1f} GB; choose a smaller size"
        )


class CpuBackend(Backend):
    """Runs a quantized plan on the CPU. Concurrent `infer` calls divide the threads among them.

    Args:
        plan: The network, with every step quantized.
        size: The size of the input images.
        threads: The thread count. The number of usable cores is its default and its maximum.
        isa: The instruction set. The default is the result of `select_isa`.
        extra_output: The output to compute in addition to the mask.

    Raises:
        InputError: `plan` or `size` is invalid, the feature buffers exceed the host's memory, or
            the host supports no instruction set.
    """

    name = "cpu"

    def __init__(
        self,
        plan: Plan,
        size: Size,
        threads: int | None = None,
        isa: Isa | None = None,
        extra_output: ExtraOutput | None = None,
    ) -> None:
        check_integer_plan(plan, plan[-1].target.channels)
        _validate_size(plan, size)
        self.plan = plan
        self.isa = isa or select_isa()
        self.threads = min(threads or count_usable_cores(), count_usable_cores())
        self.max_concurrency = min(self.threads, 2)
        self._partitioner = Partitioner(plan, self.isa, self.threads, extra_output)
        self._yield_address = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
        self._semaphore = threading.Semaphore(self.max_concurrency)
        self._active_workspaces: set[Workspace] = set()
        self._lock = threading.Lock()
        self._set_size(size)

    def _set_size(self, size: Size) -> None:
        """Create the state that clones do not share."""
        self.size = size
        self.tasks = self._partitioner.create_tasks(size)
        variants = [task.packed.variant for task in self.tasks]
        builders = {
            str(variant): partial(build_kernel_module, variant, self.isa) for variant in variants
        }
        addresses = load_functions(self.isa, {"driver": build_driver_module, **builders})
        self.kernels = [addresses[str(variant)] for variant in variants]
        self._run_driver = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 10)(addresses["driver"])
        item_rows = [task.item_rows for task in self.tasks]
        self.schedule = build_schedule(self.plan, item_rows, self.threads)
        self._executor = ThreadPoolExecutor(self.threads, "fcdn-cpu")
        self._idle_workspaces: list[Workspace] = []

    def clone_at_size(self, size: Size) -> CpuBackend:
        """Return a backend for `size` that shares the weights, the kernels and the thread limit.

        Raises:
            InputError: `size` is invalid, or its feature buffers exceed the host's memory.
        """
        _validate_size(self.plan, size)
        clone = copy.copy(self)
        clone._set_size(size)
        return clone

    def create_workspace(self) -> Workspace:
        """Return the memory for one more concurrent call."""
        workspace_type = WORKSPACE_TYPES[get_plan_task(self.plan)]
        return workspace_type(self.tasks, self.kernels, self.size, self.isa, self.threads)

    def infer(self, image: np.ndarray) -> Outputs:
        """Return the outputs of `Backend.infer` for the uint8 RGB `image` [H, W, 3].

        Raises:
            ValueError: `image` is not uint8, or its shape does not match the backend's size.
        """
        expected_shape = (self.size.height, self.size.width, 3)
        if image.shape != expected_shape or image.dtype != np.uint8:
            raise ValueError(
                f"image must be uint8 RGB of shape {expected_shape}, "
                f"got {image.dtype} of shape {image.shape}"
            )
        with self._semaphore:
            with self._lock:
                workspace = (
                    self._idle_workspaces.pop()
                    if self._idle_workspaces
                    else self.create_workspace()
                )
                self._active_workspaces.add(workspace)
                thread_count = self.threads // len(self._active_workspaces)
            try:
                outputs = self._compute_outputs(workspace, image, thread_count)
            finally:
                with self._lock:
                    self._active_workspaces.remove(workspace)
            # Not in `finally`: after an interrupt, worker threads may still use the workspace.
            self._idle_workspaces.append(workspace)
            return outputs

    def _compute_outputs(
        self, workspace: Workspace, image: np.ndarray, thread_count: int
    ) -> Outputs:
        workspace.start_frame(image)
        items, dependencies, queues = self.schedule
        queues = queues.copy()
        flags = np.zeros(len(items) + 1, np.int32)
        flags[0] = 1

        def run_worker(thread_index: int) -> None:
            scratch = workspace.scratch[thread_index]
            arrays = items, dependencies, queues, flags, workspace.steps, scratch
            addresses = (array.ctypes.data for array in arrays)
            first_queue_index = thread_index * self.threads // thread_count
            self._run_driver(
                *addresses,
                self.threads,
                first_queue_index,
                self._yield_address,
                workspace.exit_word.ctypes.data,
            )

        futures = [self._executor.submit(run_worker, index) for index in range(1, thread_count)]
        run_worker(0)
        for future in futures:
            future.result()
        return workspace.copy_outputs()

    def close(self) -> None:
        """Stop the worker threads, and free the idle workspaces."""
        self._executor.shutdown()
        self._idle_workspaces.clear()
