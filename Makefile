PYTHON ?= python3
INSTALL := install --quiet --constraint constraints.txt --editable

# The oldest cards that jaxlm supports are Turing's, of compute capability 7.5. CUDA 13 needs that and driver 580.
# CUDA is the extra to install: cuda13, cuda12, or nothing if there is no NVIDIA GPU.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12" }')

# The tests need torch, whose NVIDIA libraries would replace JAX's. So on a GPU machine they get their own environment.
DEV := $(if $(CUDA)$(wildcard .venv/lib/*/site-packages/jax_cuda*),.venv-dev,.venv)

# compile-gpu and compile-matrix compile for a GPU without having one. cuDNN is pinned because later versions refuse
# XLA's description of a card.
GPU_PACKAGES := 'jax[cuda13]' nvidia-cudnn-cu13==9.26.1.1
# cuDNN needs libcuda even with no GPU. Run as root, libcuda would create /dev/nvidiactl, after which JAX always warns of
# an unused GPU, so setpriv takes that right away. XLA's warnings are hidden: they are about tuning on a real card.
GPU_PYTHON := TF_CPP_MIN_LOG_LEVEL=2 LD_LIBRARY_PATH=$(CURDIR)/.venv-gpu/cuda-compat \
	$(if $(filter 0,$(shell id -u)),setpriv --bounding-set=-mknod --inh-caps=-mknod) .venv-gpu/bin/python

.PHONY: demo install install-dev test test-slow test-all lint docs llama.cpp compile-gpu compile-matrix

demo: install
	.venv/bin/jaxlm train --config tiny
	test -d exports/tiny || .venv/bin/jaxlm export runs/tiny exports/tiny
	.venv/bin/jaxlm generate exports/tiny --prompt "The function" --prompt "If the file" --top-k 20

install: .venv/installed

install-dev: $(DEV)/installed-dev

# The tests that run llama.cpp find it on the PATH, or here.
export PATH := $(PATH):$(CURDIR)/.venv-llama/bin

llama.cpp: .venv-llama/bin/llama-simple

.venv-llama/bin/llama-simple:
	@if command -v micromamba >/dev/null; \
	then micromamba create --yes --quiet --prefix ./.venv-llama --channel conda-forge 'llama.cpp=*=cpu*'; \
	else echo "There is no micromamba to install llama.cpp with, so the tests that run it will be skipped." >&2; fi

test: $(DEV)/installed-dev
	$(DEV)/bin/pytest --numprocesses 2 --dist worksteal -m "not slow"

test-slow: $(DEV)/installed-dev
	$(DEV)/bin/pytest --numprocesses 2 --dist worksteal -m slow

# Many slow tests wait for other processes, so a third worker keeps two cores busy. More would slow each test so much
# that those with a timeout could fail.
test-all: $(DEV)/installed-dev
	$(DEV)/bin/pytest --numprocesses 3 --dist worksteal

docs: $(DEV)/installed-dev
	$(DEV)/bin/python scripts/document_config.py
	$(DEV)/bin/python scripts/document_api.py

lint: $(DEV)/installed-dev
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

compile-gpu: .venv-gpu/installed
	@$(GPU_PYTHON) scripts/compile_gpu.py $(ARGS)

compile-matrix: .venv-gpu/installed
	@$(GPU_PYTHON) scripts/compile_matrix.py $(ARGS)

.venv/bin/pip .venv-dev/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxlm needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(@:/bin/pip=)

.venv/installed: pyproject.toml constraints.txt | .venv/bin/pip
	.venv/bin/pip $(INSTALL) '.$(if $(CUDA),[$(CUDA)])'
	touch $@

$(DEV)/installed-dev: pyproject.toml constraints.txt | $(DEV)/bin/pip
	$(DEV)/bin/pip $(INSTALL) '.[dev]'
	touch $@

.venv-gpu/cuda-compat:
	@command -v micromamba >/dev/null || { echo "This needs micromamba, to fetch Python 3.12 and libcuda." >&2; exit 2; }
	micromamba create --yes --quiet --prefix ./.venv-gpu --channel conda-forge python=3.12 pip cuda-compat

.venv-gpu/installed: pyproject.toml constraints.txt | .venv-gpu/cuda-compat
	.venv-gpu/bin/pip $(INSTALL) . $(GPU_PACKAGES)
	touch $@
