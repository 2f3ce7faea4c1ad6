PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
# The tests start many processes, each of which would otherwise compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: faults demo test agreement bench lint format setup

demo: $(INSTALLED)
	$(BIN)/ebbtide simulate -f examples/demo/cluster.yaml --catalog examples/demo/catalog.csv

# More workers than cores: the tests on a real control plane mostly wait.
test: $(INSTALLED)-dev
	$(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

agreement: export AGREEMENT_PAIRS ?= 20000
agreement: $(INSTALLED)-dev
	$(BIN)/pytest --capture=no tests/agreement
	AGREEMENT_CASES=1 $(BIN)/pytest tests/scheduling

SEEDS ?= 0 4999
faults: $(INSTALLED)-dev
	$(BIN)/python -m tests.faults.simulation $(SEEDS)

bench: $(INSTALLED)-dev
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

setup: $(INSTALLED)-dev

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Ebbtide needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv

# The demo does without the development tools, which take most of the time to install.
$(INSTALLED): pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

# Most of their modules are never imported, so they are compiled on first use.
$(INSTALLED)-dev: $(INSTALLED)
	$(INSTALL) --no-compile --editable '.[dev]'
	@touch $@
