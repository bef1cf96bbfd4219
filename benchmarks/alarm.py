"""Check that `fcdn-bench --baseline` passes unchanged runs under load but not a 20% slowdown."""

import json
import subprocess
import sys
import time

from fcdn_edge.backends.cpu.backend import CpuBackend
from fcdn_edge.defaults import BENCH_MAX_SLOWDOWN
from fcdn_edge.diagnostics.benchmark import _time_case
from fcdn_edge.utils.concurrency import count_usable_cores

BACKGROUND_LOAD_SCRIPT = "import time\nwhile True: sum(range(3_000_000)); time.sleep(0.05)"
SLOWDOWN_FACTOR = 1.2


def measure_timing(has_background_load):
    """Return the Timing of fcdn56 on the cpu backend, optionally beside a busy process."""
    script = BACKGROUND_LOAD_SCRIPT if has_background_load else ""
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        try:
            return _time_case("fcdn56", "int8", "cpu", None, None, 3, count_usable_cores())
        finally:
            process.kill()


def infer_with_slowdown(backend, image, infer=CpuBackend.infer):
    """Run `infer`, then spin until SLOWDOWN_FACTOR times its duration has passed."""
    start_time = time.perf_counter()
    outputs = infer(backend, image)
    deadline = start_time + SLOWDOWN_FACTOR * (time.perf_counter() - start_time)
    while time.perf_counter() < deadline:
        pass
    return outputs


def main():
    baseline = measure_timing(False)
    unchanged_timings = [measure_timing(index % 2) for index in range(10)]
    CpuBackend.infer = infer_with_slowdown
    slowed_timings = [measure_timing(False), measure_timing(True)]
    for name, timings in {"unchanged": unchanged_timings, "slowed": slowed_timings}.items():
        percent_changes = [100 * (timing.relative / baseline.relative - 1) for timing in timings]
        results = {
            "alarm_count": sum(change > BENCH_MAX_SLOWDOWN for change in percent_changes),
            "percent_changes": [round(change) for change in percent_changes],
            "median_ms": [round(timing.median_ms) for timing in timings],
        }
        print(json.dumps({name: results}))


if __name__ == "__main__":
    main()
