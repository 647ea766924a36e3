# Each target first sets up what it needs in a virtual environment, and builds the CUDA library.
# `make test VENV=` uses the active environment as it is instead. ARGS goes to the main command.
PYTHON ?= python3
VENV ?= .venv
ARGS ?=

# Every build shares these, so installing again or checking the wheel compiles only what changed.
export LIGHTNING_SP24_OBJECTS ?= $(CURDIR)/build/objects

python := $(if $(VENV),$(VENV)/bin/python,$(PYTHON))
needs = $(if $(VENV),$(VENV)/.has-$(1))

.PHONY: help demo test lint format check-wheel sanitize benchmark lock clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-12s %s\n", $$1, $$2 }' Makefile

demo: $(call needs,examples) ## Fine-tune a small model into 2:4, on a GPU or a CPU
	$(python) examples/demo.py $(ARGS)

test: $(call needs,dev) ## Run the tests; those that need a GPU skip without one
	$(python) -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(call needs,dev) ## Check style, formatting and types
	$(python) -m ruff check .
	$(python) -m ruff format --check .
	$(python) -m mypy

format: $(call needs,dev) ## Format the Python code
	$(python) -m ruff check --select I --fix .
	$(python) -m ruff format .

check-wheel: $(call needs,dev) ## Build a wheel, and train with it outside the checkout
	$(python) tests/check_install.py $(ARGS)

kernel_tests := $(addprefix tests/backends/test_,kernels.py dense_kernels.py grouped_kernels.py) tests/ops/test_pruned.py
kernel_tests += tests/serving/test_fp8_kernels.py tests/conversion/test_norms.py::test_values_and_gradients_are_torchs
kernel_tests += tests/nn/test_adapters.py::test_the_merged_cast_is_that_of_the_sum
layer_tests := tests/backends/test_program.py tests/core/test_mlp.py tests/nn/test_expert_kernels.py

# Without torch's caching allocator each tensor is its own allocation, so overruns can be seen.
sanitized = PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $(1) --error-exitcode 1 \
	--kernel-name kns=sp24 $(python) -m pytest -m "gpu and not heavy" $(2) $(ARGS)

# racecheck itself aborts in cuBLASLt's kernels, so it gets the tests that launch none.
sanitize: $(call needs,dev) ## Run the kernel tests under memcheck and racecheck (needs a GPU)
	@command -v compute-sanitizer >/dev/null || \
		{ echo "compute-sanitizer is not on the PATH. It comes with the CUDA toolkit." >&2; exit 1; }
	$(call sanitized,memcheck,$(kernel_tests) $(layer_tests))
	$(call sanitized,racecheck,$(kernel_tests) -k "not the_dense")

benchmark: $(call needs,examples) ## Measure speed and memory against dense (needs a GPU)
	$(python) -m benchmarks $(ARGS)

lock_options := --extra dev --universal --python-version 3.11 --output-file constraints.txt \
	--no-python-downloads --quiet --no-annotate --custom-compile-command "make lock"

lock: $(call needs,uv) ## Renew constraints.txt, the versions that these targets install
	$(if $(VENV),$(VENV)/bin/)uv pip compile pyproject.toml $(lock_options) $(or $(ARGS),--upgrade)

clean: ## Remove what was built; the environment and runs/ stay
	rm -rf build dist *.egg-info lightning_sp24/libsp24.so $(call needs,*)

ifneq ($(VENV),)
$(python):
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name it, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

install_inputs := pyproject.toml constraints.txt $(wildcard csrc/*.* csrc/*/*.cu csrc/*/*.cuh csrc/*/*.h)

$(VENV)/.has-examples: $(install_inputs) | $(python)
	$(python) -m pip install --constraint constraints.txt --editable ".[examples]"
	touch $@

$(VENV)/.has-dev: $(install_inputs) | $(python)
	$(python) -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@ $(VENV)/.has-examples

# Apart from the others, which cannot install while constraints.txt is at odds with pyproject.toml.
$(VENV)/.has-uv: | $(python)
	$(python) -m pip install "uv<1"
	touch $@
endif
