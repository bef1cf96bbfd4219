# uv creates each environment from uv.lock, on the Python version in .python-version.
PYTHON ?= python3
UV := $(or $(shell command -v uv),.venv-uv/bin/uv)
RUN := $(UV) run --frozen
DEV := UV_PROJECT_ENVIRONMENT=.venv-dev $(RUN) --extra dev
BENCH := UV_PROJECT_ENVIRONMENT=.venv-bench $(RUN) --extra bench
# A version that uv finds or downloads, or the path of an interpreter.
PYTHON310 ?= 3.10
TENSORRT_BINDINGS := $(CURDIR)/.venv-310/tensorrt-bindings

# uv does not precompile bytecode, so without this every process would recompile PyTorch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install-dev test test-python310 test-oldest lint lock bench gpu-check

demo: | $(UV)
	$(RUN) fcdn-export --int8 -o demo/model.onnx
	$(RUN) fcdn-run --demo --model demo/model.onnx -o demo/synthetic-drive.mp4

install-dev: | $(UV)
	$(DEV) python --version

# Two pytest processes, each with one PyTorch and one BLAS thread.
test: | $(UV)
	OMP_NUM_THREADS=1 $(DEV) pytest -n 2 --dist worksteal $(PYTEST_ARGS)

# JetPack 6's Python, without the extras. TensorRT's bindings are installed without their libraries,
# which is enough to check the names that the code calls; 10.3 has no wheel for Python 3.14.
test-python310: | $(UV)
	$(UV) venv -q --allow-existing --python '$(PYTHON310)' .venv-310
	$(UV) pip install -q --python .venv-310 -e '.[cuda12]' pytest pytest-timeout
	for release in cu12:10.3 cu13:10.16 cu13:11.4; do \
		$(UV) pip install -q --python .venv-310 --no-deps \
			--target "$(TENSORRT_BINDINGS)/$${release#*:}" \
			"tensorrt-$${release%:*}-bindings==$${release#*:}.*" || exit; \
	done
	FCDN_TENSORRT_BINDINGS='$(TENSORRT_BINDINGS)' .venv-310/bin/pytest -q tests/test_project.py \
		tests/backends/tensorrt/test_bindings.py -k 'every_module_compiles or real_bindings'
	.venv-310/bin/fcdn-export --int8 --size 96x64 -o .venv-310/model.onnx
	.venv-310/bin/fcdn-run --demo --frames 3 --model .venv-310/model.onnx -o .venv-310/drive.mp4

# On Python 3.10 and the lowest versions allowed. That PyTorch is a CUDA build of several GB.
test-oldest: | $(UV)
	$(UV) venv --allow-existing --python '$(PYTHON310)' .venv-oldest
	$(UV) pip install --python .venv-oldest --resolution lowest-direct -e '.[train]' \
		'pytest>=8' 'pytest-timeout>=2.3'
	$(UV) pip install --python .venv-oldest --resolution lowest-direct -e '.[cuda]'
	.venv-oldest/bin/pytest

lint: | $(UV)
	$(UV) lock --check
	$(DEV) ruff check .
	$(DEV) ruff format --check .
	$(DEV) lint-imports --no-cache
	$(DEV) mypy

lock: | $(UV)
	$(UV) lock --upgrade

bench: | $(UV)
	$(BENCH) python -m benchmarks.latency --everything --rounds 11
	$(BENCH) python -m benchmarks.latency --models fcdn-lite fcdn56 fcdn67 fcdn103 \
		--sizes 320x240 641x363 1280x720 --rounds 5

# In the caller's own environment, which on a Jetson is the one that sees TensorRT.
gpu-check:
	$(PYTHON) -m benchmarks.gpu

# From /, because pyenv's python3 fails here if the version in .python-version is not installed.
.venv-uv/bin/uv:
	cd / && $(PYTHON) -m venv '$(CURDIR)/.venv-uv'
	.venv-uv/bin/pip install -q uv
