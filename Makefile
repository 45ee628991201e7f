# Every target sets up its own virtual environment. Python 3.11 or later and make are enough.
PYTHON ?= python3
VENV ?= .venv
# More requirements for pip, such as JAX=jax==0.10.2 or JAX='jax[cuda13]'.
JAX ?=
BIN := $(VENV)/bin

.PHONY: demo test lint test-models test-ray test-large test-gpu fuzz benchmark

demo: $(VENV)/has-base
	$(BIN)/python -m examples.demo

test: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p polyshape
	$(BIN)/lint-imports

# The examples with real weights, downloaded from Hugging Face.
test-models: $(VENV)/has-test $(VENV)/has-examples $(VENV)/has-benchmarks
	$(BIN)/pytest -q -m download

fuzz: $(VENV)/has-test
	XLA_FLAGS=--xla_backend_optimization_level=0 $(BIN)/python -m tests.fuzz

benchmark: $(VENV)/has-examples $(VENV)/has-benchmarks
	$(BIN)/python -m benchmarks.serving

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q . $(JAX)
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q '.[$*]' $(JAX)
	touch $@
