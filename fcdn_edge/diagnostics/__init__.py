"""Benchmarks of models, and checks of the installation."""
