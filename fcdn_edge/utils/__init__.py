"""File, cache, progress, timing and concurrency utilities."""
