"""Inference backends, their registry, the policy that selects one, and a pool by input size."""

from fcdn_edge.backends.registry import BACKENDS

BACKEND_NAMES = ("auto", *BACKENDS)
