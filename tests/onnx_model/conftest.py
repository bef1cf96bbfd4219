"""Runs a function in a subprocess, so that a crash or a huge allocation fails only its test."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import psutil
import pytest


@cache  # a process cannot raise its hard limit, so it sets it once
def limit_address_space():
    import resource  # not available on Windows

    max_bytes = psutil.Process().memory_info().vms + (2 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))


def call_with_memory_limit(function, arguments):
    # Unpickling `function` has imported its module, so PyTorch's libraries are already mapped.
    limit_address_space()
    return function(*arguments)


@pytest.fixture(scope="module")
def run_with_memory_limit():
    """Return a function that calls `function(*arguments)` in a process with 2 GiB to allocate."""
    if sys.platform != "linux":
        pytest.skip("needs RLIMIT_AS")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:

        def run_function(function, *arguments):
            return executor.submit(call_with_memory_limit, function, arguments).result()

        yield run_function
