# Every target sets up its own virtual environment. Python 3.11 or later and make are enough.
PYTHON ?= python3
VENV ?= .venv
# A requirement for JAX, such as JAX=jax==0.10.2 or JAX='jax[cuda13]'.
JAX ?=
PIN := $(if $(JAX),--upgrade '$(JAX)')
# Of each table of tests, one row in so many is run.
ROWS ?= 1
BIN := $(VENV)/bin
NATIVE := polyshape/kernels/native
CXX_SOURCES := $(wildcard $(NATIVE)/*)
# Installing builds the kernels, so it is repeated when they change.
INSTALLED := pyproject.toml setup.py $(CXX_SOURCES)
CXXFLAGS := -std=c++17 -ffp-contract=fast -fno-math-errno -Wall -Wextra -Werror -Wno-psabi -I$(NATIVE)
RUNNER := tests/kernels/kernel_runner.cc $(filter-out %/handler.cc,$(filter %.cc,$(CXX_SOURCES)))
NATIVE_TESTS = $(BIN)/pytest -q -n auto --maxprocesses 8 -m '' tests/kernels/test_native.py

.PHONY: demo test test-quick test-long test-ops lint test-models test-ray test-large test-gpu fuzz benchmark
.PHONY: test-sanitized test-arm test-versions test-kserve test-libraries test-sweep test-comparisons
.PHONY: test-coexist test-gpu-compile test-gpu-sample

demo: $(VENV)/has-base
	$(BIN)/python -m examples.demo

test: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal --rows $(ROWS)

test-quick: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m quick

test-long: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m 'long and not large' \
		-k 'not test_padded_equals_jit' --rows $(ROWS)

# The part of the op table that `test` leaves out.
test-ops: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m long -k test_padded_equals_jit \
		--rows $(ROWS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p polyshape
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES) tests/*/*.cc
	$(CXX) $(CXXFLAGS) -fsyntax-only $(RUNNER) $(NATIVE)/handler.cc \
		-isystem "$$($(BIN)/python -c 'import jax; print(jax.ffi.include_dir())')"

# JAX's public functions: which of them compare sizes, and whether all give jax.jit's answers.
test-comparisons: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m sweep -k comparisons

test-sweep: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m sweep

# Files saved under each of two JAX versions run under the other. STEP=1 takes every op.
OTHER ?= .venv-newest
STEP ?= 16
ACROSS = XLA_FLAGS=--xla_backend_optimization_level=0 $(1)/bin/python -m tests.artifact.across_versions
test-versions: $(VENV)/has-test
	rm -rf $(VENV)/saved $(OTHER)/saved
	$(call ACROSS,$(OTHER)) write $(OTHER)/saved $(STEP)
	$(call ACROSS,$(VENV)) read $(OTHER)/saved
	$(call ACROSS,$(VENV)) write $(VENV)/saved $(STEP)
	$(call ACROSS,$(OTHER)) read $(VENV)/saved

# The kernel's tests under AddressSanitizer and UndefinedBehaviorSanitizer.
test-sanitized: $(VENV)/has-test
	$(CXX) $(CXXFLAGS) -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all -pthread \
		$(RUNNER) -o $(VENV)/sanitized-runner
	POLYSHAPE_KERNEL_RUNNER=$(VENV)/sanitized-runner $(NATIVE_TESTS)

# The same on an emulated Arm. On Debian: apt-get install g++-aarch64-linux-gnu qemu-user
test-arm: $(VENV)/has-test
	aarch64-linux-gnu-g++ $(CXXFLAGS) -O3 -static -pthread $(RUNNER) -o $(VENV)/arm-runner
	POLYSHAPE_KERNEL_RUNNER='qemu-aarch64 $(VENV)/arm-runner' $(NATIVE_TESTS)

# The examples with real weights, downloaded from Hugging Face.
test-models: $(VENV)/has-test $(VENV)/has-benchmarks
	$(BIN)/pytest -q -m download

# Other libraries hold back versions, so they get an environment of their own. It has the oldest
# supported JAX unless JAX= says otherwise: the Flax models of transformers are no longer updated.
test-libraries:
	$(MAKE) $(VENV)-libraries/has-libraries VENV=$(VENV)-libraries JAX='$(or $(JAX),jax==0.10.2)'
	$(VENV)-libraries/bin/pytest -q -n auto --maxprocesses 8 --dist loadgroup -m libraries tests/libraries

test-ray: $(VENV)/has-test $(VENV)/has-ray
	$(BIN)/pytest -q -m ray

# In an environment of its own, since kserve pins many packages.
test-kserve:
	$(MAKE) VENV=$(VENV)-kserve $(VENV)-kserve/has-test-kserve
	$(VENV)-kserve/bin/pytest -q -m kserve tests/serving/test_kserve.py

# The extras install beside transformers 4 and 5, and the chat tests pass with their tokenizers.
test-coexist:
	$(PYTHON) -m venv --clear $(VENV)-coexist
	set -e; for version in 'transformers>=4,<5' 'transformers>=5'; do \
		$(VENV)-coexist/bin/pip install -q '.[serve,examples]' pytest "$$version" $(PIN); \
		$(VENV)-coexist/bin/pip check; \
		$(VENV)-coexist/bin/pytest -q -m '' tests/serving/test_templates.py; \
	done

test-large: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m large

# Run it as: make test-gpu JAX='jax[cuda13]'
test-gpu: $(VENV)/has-test $(VENV)/has-benchmarks
	$(BIN)/pip install -q jax $(PIN)
	$(BIN)/python -c "import jax; print(jax.devices('cuda'))"
	XLA_FLAGS= $(BIN)/pytest -q -m gpu
	XLA_PYTHON_CLIENT_PREALLOCATE=false \
		$(BIN)/python -m benchmarks.serving --peers 'polyshape|jax|hand' --tolerance 2e-3

# XLA compiles for an H100, which need not be here. JAX's CUDA plugin gets an environment of its own.
GPU_TESTS ?= gpu_compile
test-gpu-compile:
	$(MAKE) VENV=$(VENV)-gpu $(VENV)-gpu/has-test-gpu-compile
	JAX_PLATFORMS=cpu XLA_FLAGS= $(VENV)-gpu/bin/pytest -q -n auto --maxprocesses 8 --dist worksteal \
		-m '$(GPU_TESTS)' tests/gpu

test-gpu-sample:
	$(MAKE) test-gpu-compile GPU_TESTS='gpu_compile and not gpu_long'

fuzz: $(VENV)/has-test
	XLA_FLAGS=--xla_backend_optimization_level=0 $(BIN)/python -m tests.programs.fuzz
	XLA_FLAGS=--xla_backend_optimization_level=0 $(BIN)/python -m tests.programs.fuzz --kind groups
	XLA_FLAGS=--xla_backend_optimization_level=0 $(BIN)/python -m tests.programs.fuzz --kind ragged
	XLA_FLAGS=--xla_backend_optimization_level=0 $(BIN)/python -m tests.programs.fuzz --kind counts
	$(BIN)/python -m tests.programs.fuzz --kind ties
	XLA_FLAGS=--xla_backend_optimization_level=0 $(BIN)/python -m tests.programs.fuzz_python

benchmark: $(VENV)/has-benchmarks
	$(BIN)/python -m benchmarks.serving

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-base: $(INSTALLED) | $(BIN)/pip
	$(BIN)/pip install -q . $(PIN)
	touch $@

$(VENV)/has-%: $(INSTALLED) | $(BIN)/pip
	$(BIN)/pip install -q '.[$*]' $(PIN)
	touch $@
