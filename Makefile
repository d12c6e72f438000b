# Each target sets up what it needs: the virtual environment and, on Debian, system packages.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := sh .ci/install-packages
COMPILER := gcc-arm-none-eabi libnewlib-arm-none-eabi
TEST_TOOLS := arduino-builder chromium clang cmake gcc git libc6-dev procps stm32flash

.PHONY: demo test lint bench compiler qemu

demo: .venv/.installed compiler qemu
	$(BIN)/nnmcu deploy --board stm32

test: .venv/.installed-dev compiler qemu
	@$(INSTALL) $(TEST_TOOLS)
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --dist worksteal $(PYTEST_FLAGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.installed-dev compiler qemu
	$(BIN)/python benchmarks/kernels.py
	$(BIN)/python benchmarks/host.py

compiler:
	@command -v arm-none-eabi-gcc >/dev/null && \
		test -f "$$(arm-none-eabi-gcc -print-file-name=nano.specs)" || $(INSTALL) $(COMPILER)

qemu:
	@command -v qemu-system-arm >/dev/null || $(INSTALL) qemu-system-arm

$(BIN)/pip:
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || $(INSTALL) python3-venv
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/.installed
