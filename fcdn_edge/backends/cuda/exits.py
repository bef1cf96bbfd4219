"""Early exit for a batch, whose frames all run the same stages."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import TypeVar

import numpy as np

from fcdn_edge.backends.base import Outputs
from fcdn_edge.ir.exits import list_exit_thresholds, should_exit, split_stages
from fcdn_edge.ir.plan import Plan

Item = TypeVar("Item")


def split_by_stage(plan: Plan, items: Sequence[Item]) -> list[list[Item]]:
    """Return `items`, which has one element per step of `plan`, grouped by stage."""
    iterator = iter(items)
    return [list(islice(iterator, len(stage))) for stage in split_stages(plan)]


def select_exit_outputs(plan: Plan, stage_logits: Iterable[np.ndarray]) -> Outputs:
    """Return "logits" [frames, classes] and "exit" [frames], from each frame's first exit.

    `stage_logits` yields the logits [frames, classes] of each stage of `plan`. It is not advanced
    after every frame has exited.
    """
    results: dict[int, tuple[np.ndarray, int]] = {}
    thresholds = [*list_exit_thresholds(plan), None]
    for exit_index, (threshold, logits) in enumerate(zip(thresholds, stage_logits, strict=True)):
        for frame, frame_logits in enumerate(logits):
            if frame not in results and should_exit(frame_logits, threshold):
                results[frame] = frame_logits.copy(), exit_index
        if len(results) == len(logits):
            break
    exit_logits, exit_indices = zip(*(results[frame] for frame in sorted(results)), strict=True)
    return {"logits": np.stack(exit_logits), "exit": np.array(exit_indices, np.int32)}
