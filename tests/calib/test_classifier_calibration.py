"""The calibration of a classifier."""

import numpy as np
import pytest

from fcdn_edge.calib.classifier_calibration import add_headroom, calibrate_classifier
from fcdn_edge.errors import InputError
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.types import Size
from tests.helpers import generate_random_classifier


def test_blank_images_are_calibrated_on_unless_all_are_blank():
    weights, frame = generate_random_classifier(0)
    plan = lower_weights(weights)
    frame = frame // 8 + 112
    black = np.zeros_like(frame)
    ranges = [
        calibrate_classifier(plan, images, "minmax", 1)["stem"].range
        for images in ([frame], [frame, black, black])
    ]
    assert np.ptp(ranges[1], axis=0).mean() > 2 * np.ptp(ranges[0], axis=0).mean()
    with pytest.raises(InputError, match="2 of 2 calibration frames are blank"):
        calibrate_classifier(plan, [black, black], "minmax", 1)


def test_headroom_widens_only_the_ranges_of_steps_that_showed_few_values():
    weights, frame = generate_random_classifier(1)
    plan = lower_weights(weights)
    calibration = calibrate_classifier(plan, [frame], "minmax", 1)
    widened = add_headroom(calibration, plan, Size(64, 64), frame_count=100)
    np.testing.assert_allclose(widened["stem"].range, calibration["stem"].range)
    (low, high), (new_low, new_high) = (x["transition0"].range for x in (calibration, widened))
    assert (new_high - new_low > 1.5 * (high - low)).all() and (new_high > high).all()
