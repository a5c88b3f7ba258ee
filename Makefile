# Each target makes its own virtual environment, and installs only what it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest
AMD := build/amd
ARM := build/arm

.PHONY: demo test test-quick test-peers test-gpu test-amd test-arm test-keeping-kernels amd-report test-wheel lint public-names

demo: $(VENV)/.has-gpu
	$(BIN)/gocunets train --data fashion-mnist-sample --model fashion-cnn --epochs 8 --out runs/demo --overwrite

test: $(VENV)/.has-test
	$(PYTEST) --numprocesses auto --maxprocesses 8 --ignore tests/peers $(ARGS)

# The engine's core and the public names, with nothing to compile.
QUICK := ir ops tensor tracing budgets optimizers nn/test_own_layers.py network/test_network.py trainers/test_trainer.py \
	trainers/test_from_step.py contract/test_public.py
test-quick: $(VENV)/.has-test
	$(PYTEST) --numprocesses auto --maxprocesses 8 --backend reference $(addprefix tests/,$(QUICK)) $(ARGS)

test-peers: $(VENV)/.has-test $(VENV)/.has-peers
	$(PYTEST) --numprocesses auto --maxprocesses 8 tests/peers $(ARGS)

test-gpu: $(VENV)/.has-test $(VENV)/.has-gpu
	$(BIN)/gocunets doctor --backend cudnn
	$(PYTEST) --numprocesses auto --maxprocesses 8 --backend cudnn --ignore tests/peers $(ARGS)

# The AMD backend without an AMD GPU: see docs/amd.md. The first run adds its kernels to those that the second compiles.
test-amd: $(AMD)/.built $(AMD)/.kernels
	$(AMD)/standin/bin/python -m pytest --numprocesses auto --maxprocesses 8 --backend miopen \
		$(addprefix tests/miopen/test_,convolutions.py networks.py device.py)
	$(PYTEST) --numprocesses auto --maxprocesses 8 $(addprefix tests/miopen/test_,header.py hiprtc.py installations.py)

# The cpu backend's results on an emulated aarch64 processor. It needs Debian, with qemu-user.
# qemu 7.2 itself aborts when a forked child of several threads starts a thread, so the test of that is left out.
test-arm: $(ARM)/.installed
	$(ARM)/python tests/arm/train.py
	$(ARM)/python -m pytest --numprocesses auto --maxprocesses 8 --backend cpu tests/backends/cpu \
		-k 'not avx and not after_fork' $(ARGS)

test-keeping-kernels:
	rm -rf $(AMD)/kernels $(AMD)/.kernels
	GOCUNETS_TEST_KERNELS=$(abspath $(AMD))/kernels $(MAKE) test ARGS=
	touch $(AMD)/.kernels

# For the owner of an AMD GPU. Whatever fails, the report is whole.
amd-report: $(VENV)/.has-test $(VENV)/.has-rocm
	@{ git describe --always --dirty; $(BIN)/pip list --disable-pip-version-check | grep -iE 'hip|rocm'; \
	$(BIN)/gocunets doctor --backend miopen && $(PYTEST) --numprocesses 4 --backend miopen -k miopen --ignore tests/peers \
		--quiet --tb=short -rf && echo "RESULT: passed" || echo "RESULT: failed"; } 2>&1 | tee amd-report.txt
	@echo "Please send us amd-report.txt."; grep -qx "RESULT: passed" amd-report.txt

test-wheel:
	PYTHON=$(PYTHON) tests/contract/wheel.sh

public-names: $(VENV)/.has-package
	$(BIN)/python -m tests.support.public > docs/public-names.txt

lint: $(VENV)/.has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(ARM)/.installed: tests/arm/install.sh $(VENV)/.has-package
	$< $(ARM) $(BIN)/pip
	touch $@

$(AMD)/.downloaded: tests/miopen/install.py | $(VENV)/.has-rocm
	$(BIN)/python $< download $(AMD)
	touch $@

$(AMD)/.built: $(AMD)/.downloaded $(wildcard tests/miopen/standin/*.*) $(VENV)/.has-test
	$(BIN)/python tests/miopen/install.py build $(AMD)
	touch $@

$(AMD)/.kernels: $(shell find gocunets_py tests -name '*.py' -o -name '*.cu')
	$(MAKE) test-keeping-kernels

$(VENV)/.has-package: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

# The NVIDIA driver decides between cuda12 and cuda13. Without one there is nothing to add.
$(VENV)/.has-gpu: $(VENV)/.has-package
	extra=$$($(BIN)/python -c "from gocunets_py.backends.nvidia.libraries import extra; print(extra() or '')") && \
	if [ -n "$$extra" ]; then $(BIN)/pip install --disable-pip-version-check --editable ".[$$extra]" && touch $@; fi

$(VENV)/.has-%: $(VENV)/.has-package
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
