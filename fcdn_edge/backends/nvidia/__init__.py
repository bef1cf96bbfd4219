"""The CUDA driver wrapper and the base class that the GPU backends share."""
