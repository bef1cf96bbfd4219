"""Loading a model, and running frames, video and datasets through its backend."""
