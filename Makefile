# Each target makes its own virtual environment, and installs only what it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest

.PHONY: demo test test-peers test-gpu lint

demo: $(VENV)/.has-gpu
	$(BIN)/gocunets train --data fashion-mnist-sample --model fashion-cnn --epochs 8 --out runs/demo --overwrite

test: $(VENV)/.has-test
	$(PYTEST) --numprocesses auto --maxprocesses 8 --ignore tests/peers $(ARGS)

test-peers: $(VENV)/.has-test $(VENV)/.has-peers
	$(PYTEST) --numprocesses auto --maxprocesses 8 tests/peers $(ARGS)

test-gpu: $(VENV)/.has-test $(VENV)/.has-gpu
	$(BIN)/gocunets doctor --backend cudnn
	$(PYTEST) --numprocesses auto --maxprocesses 8 --backend cudnn --ignore tests/peers $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(VENV)/.has-package: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

# The NVIDIA driver decides between cuda12 and cuda13. Without one there is nothing to add.
$(VENV)/.has-gpu: $(VENV)/.has-package
	extra=$$($(BIN)/python -c "from gocunets_py.backends.cudnn.libraries import extra; print(extra() or '')") && \
	if [ -n "$$extra" ]; then $(BIN)/pip install --disable-pip-version-check --editable ".[$$extra]" && touch $@; fi

$(VENV)/.has-%: $(VENV)/.has-package
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
