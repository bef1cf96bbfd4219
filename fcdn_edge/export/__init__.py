"""The export pipeline: calibration, the accuracy gate, the TensorRT engine and the report."""
