"""FC-DenseNet segmentation on edge devices. Names load on first use, so importing is instant."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from fcdn_edge.errors import AccuracyError, FcdnError, InputError, require_module

if TYPE_CHECKING:
    from fcdn_edge.archive.pipeline import segment_archive
    from fcdn_edge.export.pipeline import export_model
    from fcdn_edge.postprocessing.geometry import Polygon, extract_polygons, find_free_space
    from fcdn_edge.postprocessing.region import Region
    from fcdn_edge.runtime.cameras import segment_cameras, stream_cameras
    from fcdn_edge.runtime.classifier import Classifier
    from fcdn_edge.runtime.evaluation import evaluate
    from fcdn_edge.runtime.loading import load
    from fcdn_edge.runtime.prediction import Prediction
    from fcdn_edge.runtime.segmenter import Segmenter
    from fcdn_edge.runtime.video_pipeline import segment_video
    from fcdn_edge.train.pipeline import resume_training, train_model

__all__ = [
    "AccuracyError",
    "Classifier",
    "FcdnError",
    "InputError",
    "Polygon",
    "Prediction",
    "Region",
    "Segmenter",
    "evaluate",
    "export_model",
    "extract_polygons",
    "find_free_space",
    "load",
    "resume_training",
    "segment_archive",
    "segment_cameras",
    "segment_video",
    "stream_cameras",
    "train_model",
]

_MODULES = {
    "Classifier": "runtime.classifier",
    "Polygon": "postprocessing.geometry",
    "Prediction": "runtime.prediction",
    "Region": "postprocessing.region",
    "Segmenter": "runtime.segmenter",
    "evaluate": "runtime.evaluation",
    "export_model": "export.pipeline",
    "extract_polygons": "postprocessing.geometry",
    "find_free_space": "postprocessing.geometry",
    "load": "runtime.loading",
    "resume_training": "train.pipeline",
    "segment_archive": "archive.pipeline",
    "segment_cameras": "runtime.cameras",
    "segment_video": "runtime.video_pipeline",
    "stream_cameras": "runtime.cameras",
    "train_model": "train.pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _needs_torch(name):
        require_module("torch", "training")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    # `help` and `inspect.getmembers` get each listed name, which fails for training without torch.
    lazy_names = [name for name in _MODULES if not _needs_torch(name) or find_spec("torch")]
    return sorted([*globals(), *lazy_names])


def _needs_torch(name: str) -> bool:
    return _MODULES[name].startswith("train.")
