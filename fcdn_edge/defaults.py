"""Default values that the library uses and `--help` shows.

This module has no imports, so that the commands start quickly.
"""

MODEL_NAME = "fcdn-lite"  # the bundled weights to run, export and evaluate
ARCHITECTURE_NAME = "fcdn56"  # the architecture to train

MAX_DROP = 0.5  # percentage points of mIoU that an export may lose
MAX_CLASS_DROP = 2.0  # percentage points of one class's IoU that an export may lose
CALIBRATION_FRAMES = 32
RECOVER_SECONDS = 300  # time limit of the mixed-precision search

BENCH_SECONDS = 3
BENCH_MAX_SLOWDOWN = 15  # percent, relative to the baseline
BENCH_MAX_DROP = 0.2  # percentage points of mIoU, relative to the baseline

MIN_AREA = 64  # the smallest polygon or hole of the geometry, in pixels
TOP_CLASS_COUNT = 5  # the classes per image that a classifier reports
