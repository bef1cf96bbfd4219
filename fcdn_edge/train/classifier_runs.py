"""Assemble the Trainer of a new or a resumed classifier's run."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fcdn_edge.data.classification import ClassificationDataset, open_classification_dataset
from fcdn_edge.errors import InputError
from fcdn_edge.model.architecture_config import resolve_architecture
from fcdn_edge.model.classifiers import ClassifierArchitecture
from fcdn_edge.model.resolver import load_weights
from fcdn_edge.model.weights import WeightsMetadata
from fcdn_edge.train.checkpoint import TrainingRun, TrainingSettings
from fcdn_edge.train.classifier_sampling import is_small_size
from fcdn_edge.train.classifier_trainer import ClassifierNetwork, ClassifierTrainer
from fcdn_edge.train.distributed import TrainingContext
from fcdn_edge.train.initialization import remap_head
from fcdn_edge.train.options import NetworkOptions
from fcdn_edge.train.trainer import Trainer
from fcdn_edge.types import Size
from fcdn_edge.utils.sequences import sample_evenly

logger = logging.getLogger(__name__)

SMALL_IMAGE_MODEL = "densenet-bc40"
LARGE_IMAGE_MODEL = "densenet121"
SIZE_SAMPLE_COUNT = 9  # The number of images whose median size selects the default model.


def create_classifier_trainer(
    run_directory: Path,
    settings: TrainingSettings,
    context: TrainingContext,
    options: NetworkOptions,
) -> Trainer:
    """Return the Trainer of a new classifier.

    Raises:
        InputError: An option, the dataset, the architecture or the weights file is invalid.
    """
    if settings.batch_size == 1:
        raise InputError("batch_size must be at least 2 for a classifier's normalization, got 1")
    architecture = resolve_architecture(options.model, "classify") if options.model else None
    initial_weights = None if options.init is None else load_weights(options.init, "classify")
    dataset = _open_dataset(settings)
    if initial_weights:
        if architecture not in (None, initial_weights.metadata.architecture):
            raise InputError(
                f"--init {options.init} does not have the architecture of --model {options.model}",
                remedy="omit --model to fine-tune the weights in their own architecture",
            )
        metadata = replace(initial_weights.metadata, classes=dataset.classes, notes={})
    else:
        architecture = architecture or resolve_architecture(_select_model(dataset, options.size))
        assert isinstance(architecture, ClassifierArchitecture)
        metadata = WeightsMetadata(architecture, dataset.classes, architecture.default_size)
    metadata = replace(metadata, size=options.size or metadata.size)

    network = _build_network(metadata, settings)
    if initial_weights:
        tensors = remap_head(initial_weights, dataset.classes, None)
        network.import_state_dict({name: torch.tensor(array) for name, array in tensors.items()})
    run = TrainingRun(metadata, replace(settings, keep_aspect_ratio=False, shared_norm=False))
    return ClassifierTrainer(run_directory, run, network, dataset, context)


def restore_classifier_trainer(
    run_directory: Path, run: TrainingRun, state_dicts: dict[str, Any], context: TrainingContext
) -> Trainer:
    """Return the Trainer that continues from the result of `load_checkpoint`.

    Raises:
        InputError: The checkpoint is damaged, or the dataset is invalid or has other classes.
    """
    metadata = run.description
    assert isinstance(metadata, WeightsMetadata)
    dataset = _open_dataset(run.settings).align_classes(metadata.classes)
    network = _build_network(metadata, run.settings)
    trainer = ClassifierTrainer(run_directory, run, network, dataset, context)
    trainer.load_state_dicts(state_dicts)
    return trainer


def _open_dataset(settings: TrainingSettings) -> ClassificationDataset:
    path, *other_paths = settings.data_sources
    if other_paths:
        raise InputError(
            f"--task classify takes one --data, got {len(settings.data_sources)}",
            remedy="merge the datasets' class directories",
        )
    return open_classification_dataset(path)


def _select_model(dataset: ClassificationDataset, size: Size | None) -> str:
    """Return the name of the default model for `size`, or else for the images of `dataset`."""
    if size is None:
        split = dataset.get_split("train")
        indices = sample_evenly(range(len(split)), SIZE_SAMPLE_COUNT)
        sizes = sorted((Size.from_image(split.read_image(index)) for index in indices), key=max)
        size = sizes[len(sizes) // 2]
    name = SMALL_IMAGE_MODEL if is_small_size(size) else LARGE_IMAGE_MODEL
    logger.info("training %s, the default for images of %s", name, size)
    return name


def _build_network(metadata: WeightsMetadata, settings: TrainingSettings) -> ClassifierNetwork:
    """Return a randomly initialized network, whose exits give every class the same logit.

    Random exits would pass noise to pretrained layers, and outweigh a short run's updates.
    """
    torch.manual_seed(settings.seed)
    network = ClassifierNetwork(
        metadata.architecture,
        len(metadata.classes),
        metadata.epsilon,
        recompute=settings.memory_efficient,
    )
    for layer in network.layers:
        if layer.kind == "linear":
            nn.init.zeros_(network.get_conv_layer(layer).conv.weight)
    return network
