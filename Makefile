# Each target sets up what it needs in $(VENV) and build/, at the versions in requirements.lock.

PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint requirements.lock
# The CPU build: a CUDA build is several gigabytes, and pins its own Triton.
TORCH := torch==2.13.0+cpu
# Beside the locked Triton, the releases that each family of tactics is compiled with. All the others: "3.6 3.7 3.9".
TRITONS ?= 3.6
# torchvision needs a CUDA build of torch, which brings its own Triton.
ZOO_PACKAGES := torch==2.11.0 torchvision==0.26.0 timm==1.0.32 transformers==5.17.0 diffusers==0.44.0 onnxruntime==1.32.0
CUDA_IF_GPU = $(shell nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU' && echo $(VENV)/.extra-cuda)

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: setup test test-windows lint fuzz zoo opinfo sanitize docs conformance demo lock clean
.NOTPARALLEL:

# Tests always take the cuda extra: without a GPU, kernels are still compiled and interpreted.
test: lint $(TRITONS:%=build/triton-%/.ready)
	$(BIN)/pytest -n auto $(ARGS)

# A Windows Python, and C++ from mingw, under wine.
test-windows: build/windows/.ready
	$(BIN)/pytest tests/windows $(ARGS)

setup: $(VENV)/.extra-test $(VENV)/.extra-cuda

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Random graphs and damaged files, for about an hour. `make fuzz ARGS=--help` shows how to run a part.
fuzz: setup
	$(BIN)/python -m tests.fuzz $(ARGS)

# About 150 models from four libraries, and single layers. It needs no GPU; `make zoo ARGS=--card` builds, checks and times them on one.
zoo: build/zoo-venv/.ready
	build/zoo-venv/bin/python -m benchmarks.zoo $(ARGS)

# PyTorch's own operator samples, against eager.
opinfo: setup
	$(BIN)/python -m tests.opinfo $(ARGS)

# Every family of GPU kernels under NVIDIA's compute-sanitizer. `make sanitize TOOL=synccheck` picks another of its tools.
TOOL ?= memcheck
sanitize: setup
	compute-sanitizer --tool $(TOOL) --target-processes application-only --error-exitcode 1 \
		$(BIN)/pytest -m gpu -k "not ptx and not every_tactic" $(ARGS) \
		tests/backends/cuda tests/backends/test_numerics.py tests/backends/test_suite.py

docs: setup
	$(BIN)/python -m tests.support.api_page > docs/api.md

# All of ONNX's node cases. It rewrites the table in docs/operators.md, unless given ARGS, such as "--device CUDA".
conformance: setup
	$(BIN)/python -m tests.conformance $(or $(ARGS),--docs docs/operators.md)

# `make demo PHOTO=cat.jpg` classifies a photo of your own.
demo: $(VENV)/.extra-demo $(CUDA_IF_GPU)
	$(BIN)/python examples/demo.py $(if $(PHOTO),"$(PHOTO)")

# Needs uv. Keeps the current pins where it can; `make lock ARGS=--upgrade` moves them.
UV ?= uv
lock:
	echo torch | $(UV) pip compile pyproject.toml --all-extras --group build --universal --python-version 3.11 \
		--excludes /dev/stdin --quiet --custom-compile-command "make lock" --output-file requirements.lock $(ARGS)

clean:
	rm -rf build dist .venv .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

# The build back end is installed here, not in pip's isolated environment, so that it too is locked.
$(VENV)/.base: requirements.lock pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) hatchling editables
	@touch $@

$(VENV)/.torch: $(VENV)/.base
	$(INSTALL) $(TORCH) 2>/dev/null || $(INSTALL) $(TORCH) --extra-index-url https://download.pytorch.org/whl/cpu
	@touch $@

$(VENV)/.extra-test: $(VENV)/.torch

$(VENV)/.extra-%: $(VENV)/.base
	$(INSTALL) --no-build-isolation --editable ".[$*]"
	@touch $@

build/triton-%/.ready: | $(VENV)/.base
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --no-compile --upgrade --target $(@D) "triton==$*.*"
	@touch $@

build/zoo-venv/.ready: Makefile pyproject.toml
	$(PYTHON) -m venv build/zoo-venv
	build/zoo-venv/bin/pip install --quiet --disable-pip-version-check $(ZOO_PACKAGES) --editable ".[cuda,torch]"
	@touch $@

build/windows/.ready: $(VENV)/.extra-test tests/windows/prepare.py
	$(BIN)/python -m tests.windows.prepare
	@touch $@
