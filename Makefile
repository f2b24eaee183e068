PYTHON ?= python3
CONFIG ?= serve_config.yaml
BIN := .venv/bin

export RAY_USAGE_STATS_ENABLED := 0
export VLLM_NO_USAGE_STATS := 1

.PHONY: serve test install lint constraints

serve: install
	@$(BIN)/triptych serve $(CONFIG)

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Triptych needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	touch $@

# vLLM caps several of our dependencies, so the pins are resolved together with it.
constraints: install
	echo 'vllm==0.35.*' | $(BIN)/uv pip compile --quiet --no-header --no-annotate --all-extras pyproject.toml - -o constraints.txt
