"""Assemble the Trainer of a new or a resumed segmentation run."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fcdn_edge import defaults
from fcdn_edge.calib.calibration import Calibration, StepStatistics
from fcdn_edge.calib.weights_calibration import calibrate_weights
from fcdn_edge.data.class_map import ClassMap, read_class_map
from fcdn_edge.errors import InputError
from fcdn_edge.model.architecture import Architecture
from fcdn_edge.model.architecture_config import resolve_architecture
from fcdn_edge.model.network import Network
from fcdn_edge.model.resolver import load_weights
from fcdn_edge.model.weights import Weights, WeightsMetadata
from fcdn_edge.train.checkpoint import TrainingRun, TrainingSettings
from fcdn_edge.train.distributed import TrainingContext
from fcdn_edge.train.initialization import create_weights, expand_to_architecture, remap_head
from fcdn_edge.train.mixture import Mixture
from fcdn_edge.train.options import NetworkOptions
from fcdn_edge.train.qat import FakeQuantizedNetwork
from fcdn_edge.train.recipes import select_recipe
from fcdn_edge.train.segmentation_trainer import SegmentationTrainer
from fcdn_edge.train.shared_norm import SharedNormNetwork, has_shared_norms
from fcdn_edge.train.soft_labels import SoftLabeler
from fcdn_edge.train.teacher_network import TeacherMetadata, TeacherNetwork
from fcdn_edge.train.trainer import Trainer
from fcdn_edge.types import CAMVID_SIZE, Size

# The side of a teacher's patch in pixels of the frame. The cost grows with 1 / stride^2 or faster.
GPU_PATCH_STRIDE = 8
CPU_PATCH_STRIDE = 12


def create_teacher_trainer(
    run_directory: Path, settings: TrainingSettings, context: TrainingContext, size: Size | None
) -> Trainer:
    """Return the Trainer that fits a teacher at the base `size`. On a CPU, its backbone is frozen.

    Raises:
        InputError: A dataset or the backbone is invalid.
    """
    size = size or CAMVID_SIZE
    size.validate()
    mixture = Mixture(settings, size)
    _read_checked_class_map(settings, mixture.source_names)
    metadata = TeacherMetadata(
        backbone=str(settings.backbone),
        classes=mixture.classes,
        size=size,
        is_frozen=not context.is_cuda,
        patch_stride=GPU_PATCH_STRIDE if context.is_cuda else CPU_PATCH_STRIDE,
    )
    run = TrainingRun(metadata, settings)
    return SegmentationTrainer(
        run_directory, run, _build_teacher(metadata, settings), mixture, context
    )


def create_segmentation_trainer(
    run_directory: Path,
    settings: TrainingSettings,
    context: TrainingContext,
    options: NetworkOptions,
) -> Trainer:
    """Return the Trainer of a new segmentation network.

    Raises:
        InputError: A dataset, an architecture, a weights file or the teacher is invalid.
    """
    size, model, init, teacher = options
    architecture = resolve_architecture(model or defaults.ARCHITECTURE_NAME, "segment")
    assert isinstance(architecture, Architecture)
    initial_weights = None if init is None else load_weights(init)
    if initial_weights and model and architecture != initial_weights.metadata.architecture:
        try:
            initial_weights = expand_to_architecture(initial_weights, architecture, settings.seed)
        except InputError as error:
            raise InputError(
                f"--init {init} cannot grow into --model {model}: {error.reason}",
                remedy="omit --model to fine-tune the weights in their own architecture",
            ) from error
    labeler = _load_labeler(settings, context)
    teacher_weights = None if teacher is None or labeler else load_weights(teacher)

    # A teacher, and the weights that QAT fine-tunes, determine the classes.
    class_sources = [labeler, teacher_weights, initial_weights if settings.qat else None]
    class_lists = [source.metadata.classes for source in class_sources if source]
    if not all(classes.has_same_names(class_lists[0]) for classes in class_lists):
        raise InputError("with --qat, --teacher must have the classes of --init, in their order")
    size = size or (initial_weights.metadata.size if initial_weights else CAMVID_SIZE)
    size.validate()
    mixture = Mixture(settings, size, class_lists[0] if class_lists else None)
    initial_names = initial_weights.metadata.classes.names if initial_weights else ()
    class_map = _read_checked_class_map(settings, [*mixture.source_names, *initial_names])
    metadata = WeightsMetadata(architecture, mixture.classes, size)
    if initial_weights:
        metadata = replace(initial_weights.metadata, classes=mixture.classes, size=size, notes={})
    shared_norm = _should_share_norms(settings, architecture, initial_weights)
    settings = replace(settings, shared_norm=shared_norm)

    calibration: Calibration = {}
    if settings.qat and initial_weights:
        weights = replace(initial_weights, metadata=metadata)
        calibration = calibrate_weights(weights, mixture.create_dataset())
    network = _build_network(metadata, settings, calibration)
    if initial_weights:
        tensors = remap_head(initial_weights, mixture.classes, None if settings.qat else class_map)
        network.import_state_dict({name: torch.tensor(array) for name, array in tensors.items()})
    run = TrainingRun(
        metadata, settings, teacher=teacher_weights.metadata if teacher_weights else None
    )
    read_soft_labels = labeler.read_soft_labels if labeler else None
    return SegmentationTrainer(
        run_directory, run, network, mixture, context, teacher_weights, read_soft_labels
    )


def restore_segmentation_trainer(
    run_directory: Path, run: TrainingRun, state_dicts: dict[str, Any], context: TrainingContext
) -> Trainer:
    """Return the Trainer that continues from the result of `load_checkpoint`.

    Raises:
        InputError: The checkpoint is damaged, or a dataset or the teacher is missing or invalid.
    """
    metadata = run.description
    mixture = Mixture(run.settings, metadata.size, metadata.classes)
    calibration = {
        step_name: StepStatistics(*(tensor.numpy() for tensor in tensors))
        for step_name, tensors in state_dicts.get("calibration", {}).items()
    }
    network: Network | TeacherNetwork
    if isinstance(metadata, TeacherMetadata):
        network = _build_teacher(metadata, run.settings)
    else:
        network = _build_network(metadata, run.settings, calibration)
    teacher_weights = None
    if run.teacher:
        teacher_weights = create_weights(run.teacher, state_dicts.get("teacher", {}))
    labeler = _load_labeler(run.settings, context)
    if labeler and not labeler.metadata.classes.has_same_names(metadata.classes):
        raise InputError(f"the classes of {run.settings.fitted_teacher} changed during the run")
    read_soft_labels = labeler.read_soft_labels if labeler else None
    trainer = SegmentationTrainer(
        run_directory, run, network, mixture, context, teacher_weights, read_soft_labels
    )
    trainer.load_state_dicts(state_dicts)
    return trainer


def _read_checked_class_map(settings: TrainingSettings, class_names: list[str]) -> ClassMap | None:
    """Return the run's class map. Raise InputError if it lists a class outside `class_names`."""
    if settings.class_map is None:
        return None
    class_map = read_class_map(settings.class_map)
    class_map.require_used(class_names)
    return class_map


def _load_labeler(settings: TrainingSettings, context: TrainingContext) -> SoftLabeler | None:
    return SoftLabeler(Path(settings.fitted_teacher), context) if settings.fitted_teacher else None


def _should_share_norms(
    settings: TrainingSettings, architecture: Architecture, initial_weights: Weights | None
) -> bool:
    """Return whether the run can train a SharedNormNetwork."""
    if settings.recipe != "fast" or settings.memory_efficient or settings.qat:
        return False
    if initial_weights:
        return has_shared_norms(initial_weights)
    return architecture.supports_shared_norm


def _build_teacher(metadata: TeacherMetadata, settings: TrainingSettings) -> TeacherNetwork:
    torch.manual_seed(settings.seed)
    return TeacherNetwork(metadata)


def _build_network(
    metadata: WeightsMetadata, settings: TrainingSettings, calibration: Calibration
) -> Network:
    """Return a randomly initialized network. Only QAT uses `calibration`."""
    class_count = len(metadata.classes)
    torch.manual_seed(settings.seed)
    if settings.qat:
        return FakeQuantizedNetwork(metadata, calibration)
    if settings.shared_norm:
        return SharedNormNetwork(metadata.architecture, class_count, metadata.epsilon)
    dropout = select_recipe(settings).dropout
    return Network(
        metadata.architecture, class_count, metadata.epsilon, dropout, settings.memory_efficient
    )
