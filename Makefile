PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: install compiled demo test test-slow test-zoo lint docs bench

install: $(VENV)/.installed

$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed: $(VENV)/.product
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: $(VENV)/.product
	$(BIN)/python examples/demo.py $(if $(MODELS),"$(MODELS)")

# The tests start hundreds of processes, and with PYTHONDONTWRITEBYTECODE each would compile the sources anew.
compiled: install
	$(BIN)/python -m compileall -q ingest workers tests/support

test: compiled
	$(BIN)/python -m pytest -n auto --dist loadfile

test-slow: compiled
	$(BIN)/python -m pytest -n auto --dist loadfile -m slow

test-zoo: compiled
	$(BIN)/python -m pytest -m zoo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m tests.support.lowering_table > ingest/lowers_to.json
	$(BIN)/python -m tests.support.operator_table > docs/operators.md

bench: install
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	TEST_MINIO="$${TEST_MINIO:-$$(command -v minio || .ci/minio)}" \
		$(BIN)/python -m benchmarks.run $(or $(BENCH),--chart docs/benchmarks.png)
