"""One training step: augmentation, the forward and backward passes, and the update."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fcdn_edge.model.network import InputStatistics, normalize_images
from fcdn_edge.train.augmentation import Augmentation
from fcdn_edge.train.classifier_sampling import ClassifierBatch
from fcdn_edge.train.distillation import Teacher
from fcdn_edge.train.distributed import TrainingContext
from fcdn_edge.train.losses import SegmentationLoss
from fcdn_edge.train.optimizers import Optimizer
from fcdn_edge.train.recipes import Recipe
from fcdn_edge.train.sampling import Batch

AnyBatch = Batch | ClassifierBatch
# Takes a batch in host memory and the learning rate factor, and returns the loss on the device.
StepFunction = Callable[[AnyBatch, float], Tensor]

EAGER_STEP_COUNT = 3  # Steps before a capture, which compile, tune and allocate optimizer state.
MAX_QUEUED_STEPS = 2  # Bounds the host's lead over the device, so that the elapsed time is true.


@dataclass(frozen=True)
class StepModules:
    """What a segmentation step computes, all on the training device.

    Attributes:
        augmentation: Makes the crops.
        model: The network, or its data-parallel wrapper.
        input_statistics: The network's input normalization.
        criterion: The supervised loss.
        teacher: The network whose distillation loss is added, or None.
        optimizer: Updates the network.
    """

    augmentation: Augmentation
    model: nn.Module
    input_statistics: InputStatistics
    criterion: SegmentationLoss
    teacher: Teacher | None
    optimizer: Optimizer


def create_step_function(
    modules: StepModules, recipe: Recipe, context: TrainingContext
) -> StepFunction:
    """Return a function that runs one step of a segmentation network."""

    def compute_loss(images: Tensor, targets: Tensor) -> Tensor:
        with context.autocast():
            logits = modules.model(normalize_images(images, modules.input_statistics))
            teacher_loss = modules.teacher.compute_loss(logits, images) if modules.teacher else 0
        return modules.criterion(logits, targets) + teacher_loss

    return compose_step(modules.augmentation, compute_loss, modules.optimizer, recipe, context)


def compose_step(
    augment: Callable[[Any], tuple[Tensor, Tensor]],
    compute_loss: Callable[[Tensor, Tensor], Tensor],
    optimizer: Optimizer,
    recipe: Recipe,
    context: TrainingContext,
) -> StepFunction:
    """Return a step that minimizes `compute_loss(*augment(batch))`.

    On a single GPU, it replays one CUDA graph.
    """
    if context.is_cuda and recipe.is_compiled:
        augment = torch.compile(augment, dynamic=False)
        compute_loss = torch.compile(compute_loss, dynamic=False)

    def run_on_device(batch: AnyBatch, lr_factor: Tensor) -> Tensor:
        loss = compute_loss(*augment(batch))
        loss.backward()
        optimizer.step(lr_factor)
        return loss.detach()

    def run_eagerly(batch: AnyBatch, lr_factor: float) -> Tensor:
        device = context.device
        return run_on_device(batch.to_device(device), torch.full((), lr_factor, device=device))

    if context.is_cuda and recipe.is_capturable and context.world_size == 1:
        return GraphedStep(run_on_device, context.device)
    return run_eagerly


class GraphedStep:
    """Runs `function(batch, lr_factor)` on `device`, as one CUDA graph per batch shape."""

    def __init__(
        self, function: Callable[[AnyBatch, Tensor], Tensor], device: torch.device
    ) -> None:
        self.function = function
        self.device = device
        self.stream = torch.cuda.Stream()  # Eager steps and the capture must use the same stream.
        self.memory_pool = torch.cuda.graph_pool_handle()
        self.lr_factor = torch.zeros((), device=device)
        self.step_counts: Counter[object] = Counter()
        self.graphs: dict[object, tuple[torch.cuda.CUDAGraph, AnyBatch, Tensor]] = {}
        self.completion_events: deque[torch.cuda.Event] = deque()

    def __call__(self, batch: AnyBatch, lr_factor: float) -> Tensor:
        """Queue a step on `batch`, which is in pinned host memory, and return its loss."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.lr_factor.fill_(lr_factor)
            loss = self._run_step(batch)
        torch.cuda.current_stream().wait_stream(self.stream)
        self.completion_events.append(self.stream.record_event())
        if len(self.completion_events) > MAX_QUEUED_STEPS:
            self.completion_events.popleft().synchronize()
        return loss.clone()

    def _run_step(self, batch: AnyBatch) -> Tensor:
        shape = tuple(field.shape if isinstance(field, Tensor) else field for field in batch)
        self.step_counts[shape] += 1
        if self.step_counts[shape] <= EAGER_STEP_COUNT:
            return self.function(batch.to_device(self.device), self.lr_factor)
        if shape not in self.graphs:
            graph = torch.cuda.CUDAGraph()
            inputs = batch.to_device(self.device)
            # The default mode would fail when a loader thread allocates pinned memory.
            with torch.cuda.graph(graph, self.memory_pool, self.stream, "thread_local"):
                self.graphs[shape] = (graph, inputs, self.function(inputs, self.lr_factor))
        graph, inputs, loss = self.graphs[shape]
        for destination, source in zip(inputs, batch, strict=True):
            if isinstance(destination, Tensor) and isinstance(source, Tensor):
                destination.copy_(source, non_blocking=True)
        graph.replay()
        return loss
