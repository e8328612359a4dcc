PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

# CUDA 13 needs driver 580 and compute capability 7.5. With no NVIDIA GPU this is empty.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12" }')

.PHONY: demo install test lint

demo: install
	$(BIN)/jaxlm train --config tiny
	test -d exports/tiny || $(BIN)/jaxlm export runs/tiny exports/tiny
	$(BIN)/jaxlm generate exports/tiny --prompt "The function" --prompt "If the file" --top-k 20

install: .venv/installed

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxlm needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.$(if $(CUDA),[$(CUDA)])'
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) '.[dev]'
	touch $@
