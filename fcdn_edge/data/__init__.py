"""Reads labelled datasets. `formats.open_dataset` is the entry point."""
