"""Confidence for frames that are decoded on the GPU, on the fake driver."""

import numpy as np

import fcdn_edge
from fcdn_edge.resizing import resize_mask
from fcdn_edge.types import Size
from tests.backends.cuda.helpers import save_small_model
from tests.gpu_video.helpers import write_video


def test_a_batch_from_nvdec_has_the_confidence_of_each_frame(gpu, without_tuning):
    path = write_video("a.mp4", 2, (37 * 2, 33 * 2))
    with fcdn_edge.load(save_small_model(), "cuda", batch=2) as segmenter:
        results = list(segmenter.stream(path, confidence=True))
    assert {result.source_frame.pixels.decoder_name for result in results} == {"nvdec"}
    with fcdn_edge.load("model.onnx", "cpu") as reference:
        expected = [reference.predict(result.frame, confidence=True) for result in results]
    # The GPU's color conversion and resizing round differently, so the inputs differ slightly.
    errors = [
        [abs(result.confidence - other.confidence).mean() for other in expected]
        for result in results
    ]
    assert np.argmin(errors, 1).tolist() == [0, 1]
    assert np.diag(errors).max() < 2e-3
    outputs = results[0].network_outputs
    assert np.array_equal(resize_mask(outputs["mask"], Size(74, 66)), results[0].mask)
    assert np.array_equal(results[0].with_mask(results[1].mask).confidence, results[0].confidence)
