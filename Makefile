PYTHON ?= python3
INSTALL := install --quiet --constraint constraints.txt --editable

# CUDA 13 needs driver 580 and compute capability 7.5. With no NVIDIA GPU this is empty.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12" }')

# The tests need torch, whose NVIDIA libraries would replace JAX's. So beside those, they get their own environment.
DEV := $(if $(CUDA)$(wildcard .venv/lib/*/site-packages/jax_cuda*),.venv-dev,.venv)

# Compiling for a GPU that is not there takes this JAX, and with it Python 3.12.
H100_JAX := jax[cuda13]==0.11.2

.PHONY: demo install test test-slow lint docs llama.cpp compile-h100

demo: install
	.venv/bin/jaxlm train --config tiny
	test -d exports/tiny || .venv/bin/jaxlm export runs/tiny exports/tiny
	.venv/bin/jaxlm generate exports/tiny --prompt "The function" --prompt "If the file" --top-k 20

install: .venv/installed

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

docs: $(DEV)/installed-dev
	$(DEV)/bin/python scripts/document_config.py
	$(DEV)/bin/python scripts/document_api.py

lint: $(DEV)/installed-dev
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

compile-h100: .venv-h100/installed
	.venv-h100/bin/python scripts/compile_h100.py $(ARGS)

.venv/bin/pip .venv-dev/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxlm needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(@:/bin/pip=)

.venv/installed: pyproject.toml constraints.txt | .venv/bin/pip
	.venv/bin/pip $(INSTALL) '.$(if $(CUDA),[$(CUDA)])'
	touch $@

$(DEV)/installed-dev: pyproject.toml constraints.txt | $(DEV)/bin/pip
	$(DEV)/bin/pip $(INSTALL) '.[dev]'
	touch $@

.venv-h100/bin/pip:
	@for python in $(PYTHON) python3.13 python3.12; do \
		$$python -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && exec $$python -m venv .venv-h100; \
	done; \
	command -v micromamba >/dev/null && exec micromamba create --yes --quiet --prefix ./.venv-h100 --channel conda-forge python=3.12 pip; \
	echo "This needs Python 3.12 or later, or micromamba to fetch it: make compile-h100 PYTHON=/path/to/python3.12" >&2; exit 2

.venv-h100/installed: pyproject.toml constraints.txt | .venv-h100/bin/pip
	grep -Ev '^jax(lib)?==' constraints.txt > .venv-h100/constraints.txt
	.venv-h100/bin/pip install --quiet --constraint .venv-h100/constraints.txt '$(H100_JAX)' --editable .
	touch $@
