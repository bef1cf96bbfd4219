"""The TensorRT engine builder and backend."""
