"""The ONNX graph builder, and the exported model file."""
