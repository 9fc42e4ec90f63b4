PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
PYTEST_FLAGS ?=

BIN := $(VENV)/bin
# With pip's CUDA toolkit, a GPU needs only its driver.
WITH_CUDA := $(if $(filter Linux,$(shell uname)),eval "$$($(BIN)/tvm-numerics env)" &&)
# Where torch can be imported, `import tvm` does so and takes three times as long. Tests start many
# processes, so only those that need torch get to see it.
FRONTENDS := $(VENV)/frontends

.PHONY: demo test lint

demo: $(VENV)/.has-cuda
	$(WITH_CUDA) $(BIN)/python examples/demo.py

test: $(VENV)/.has-test $(FRONTENDS)/.installed
	$(WITH_CUDA) $(BIN)/python -m pytest -n auto $(PYTEST_FLAGS)
	$(WITH_CUDA) PYTHONPATH=$(abspath $(FRONTENDS)) $(BIN)/python -m pytest -m frontends $(PYTEST_FLAGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(FRONTENDS)/.installed: | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --upgrade \
		--target $(FRONTENDS) torch==2.16.0 'transformers>=5.27' onnx
	touch $@

# Marks that one of pyproject.toml's extras is installed.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
