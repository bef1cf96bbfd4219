"""Comparisons with other runtimes. Run each as `python -m benchmarks.NAME`."""
