"""INT8 calibration, quantization and the accuracy gate."""
