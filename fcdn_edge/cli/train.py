"""The fcdn-train command, which starts or resumes a training run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from fcdn_edge import defaults
from fcdn_edge.cli.common import (
    PATH_TYPE,
    class_map_option,
    define_command,
    print_result,
    size_option,
)
from fcdn_edge.errors import InputError, require_module
from fcdn_edge.model.architecture import ARCHITECTURES
from fcdn_edge.model.classifiers import CLASSIFIERS


@define_command("fcdn-train")
@click.option(
    "--task",
    type=click.Choice(["segment", "classify"]),
    help="[default: that of --model or --init, or else segment]",
)
@click.option(
    "--data",
    multiple=True,
    metavar="PATH|camvid",
    help="A dataset, or unlabeled footage for --teacher. It can be repeated.",
)
@click.option(
    "--data-weight",
    "data_weights",
    type=float,
    multiple=True,
    metavar="N",
    help="The share of the crops for each --data, in order.  [default: equal]",
)
@class_map_option
@click.option(
    "-o", "--output", type=PATH_TYPE, required=True, metavar="DIR", help="The run's directory."
)
@click.option(
    "--model",
    metavar="NAME|FILE",
    help=f"{', '.join(ARCHITECTURES)} or TOML. Classifiers: {', '.join(CLASSIFIERS)}.  "
    f"[default: {defaults.ARCHITECTURE_NAME}, or a classifier for the image size]",
)
@click.option("--epochs", type=float, metavar="N", help="Budget: crops per training frame.")
@click.option("--minutes", type=float, metavar="N", help="Budget: wall-clock time.")
@click.option("--resume", is_flag=True, help="Resume the run in DIR from its checkpoint.")
@click.option("--recipe", type=click.Choice(["fast", "paper"]), help="[default: fast]")
@click.option("--init", metavar="WEIGHTS", help="Weights to fine-tune, or to expand to --model.")
@click.option("--teacher", metavar="WEIGHTS", help="Weights, or a --backbone run, to distill from.")
@click.option(
    "--backbone", metavar="NAME", help="Fit a teacher on this DINOv2 model, instead of a network."
)
@click.option("--every", type=int, metavar="N", help="Use every Nth training frame.")
@size_option
@click.option("--batch-size", type=int, metavar="N", help="Crops per step and process.")
@click.option(
    "--memory-efficient", is_flag=True, default=None, help="Recompute activations to save memory."
)
@click.option("--qat", is_flag=True, default=None, help="Fine-tune --init in INT8 arithmetic.")
@click.option("--seed", type=click.IntRange(0), metavar="N", help="[default: 0]")
def main(data: tuple[str, ...], output: Path, resume: bool, as_json: bool, **options: Any) -> None:
    """Train an FC-DenseNet or a DenseNet classifier, and write DIR/weights.safetensors.

    \b
    Examples:
      fcdn-train --data camvid -o runs/a --minutes 60
      fcdn-train --data my-frames -o runs/b --init fcdn56 --epochs 30
      fcdn-train --data my-frames -o runs/t --backbone facebook/dinov2-base
      fcdn-train --data my-frames --data drives/ -o runs/c --teacher runs/t --init fcdn-lite
      fcdn-train --task classify --data weather/ -o runs/d --minutes 30
      fcdn-train -o runs/a --resume
    """
    require_module("torch", "training")
    from fcdn_edge.train.checkpoint import require_same_settings
    from fcdn_edge.train.pipeline import resume_training, train_model

    specified_options = {name: value for name, value in options.items() if value not in (None, ())}
    if resume:
        require_same_settings(output, specified_options)
        result = resume_training(output, data or None)
    elif not data:
        raise InputError(
            "--data is required for a new run", remedy="pass a dataset directory, or camvid"
        )
    else:
        result = train_model(data, output, **specified_options)
    # Under torchrun, only the main process has scores to print.
    if result.validation:
        text = f"Wrote {result.weights}: validation {result.format_scores()}"
        print_result(result, as_json, text)
