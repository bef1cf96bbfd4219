"""Network architectures, weights files and the PyTorch module."""
