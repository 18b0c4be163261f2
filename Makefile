# Python 3.14 runs every test; 3.15 skips those that need onnxruntime. The fallback is resolved outside the checkout,
# where pyenv does not read .python-version.
PRINT_EXECUTABLE := -c 'import sys; print(sys.executable)'
PYTHON ?= $(shell python3.14 $(PRINT_EXECUTABLE) 2>/dev/null || (cd / && python3 $(PRINT_EXECUTABLE)))
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
UV_INSTALL := $(BIN)/uv --system-certs pip install --python $(BIN)/python --constraint constraints.txt

# uv compiles no bytecode, so Python must cache that of the modules that are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run install test lint test-default test-slow

# For example: make run ARGS="path/to/data --preset quick"
run: install
	@$(BIN)/lookout run $(ARGS)

install: .venv/installed

test: lint test-default

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

test-default: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 20 -m "not slow"

# Long end-to-end scenarios, real third-party servers and random kills. A test whose server is not on PATH is skipped.
test-slow: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow

# uv is several times faster than pip, but does not read pip's configuration, which may name the only reachable index.
.venv/installed: pyproject.toml constraints.txt
	$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null || "$(PYTHON)" -m venv --clear .venv
	$(PIP_INSTALL) --quiet uv
	$(UV_INSTALL) --editable '.[dev]' || $(PIP_INSTALL) --editable '.[dev]'
	@touch $@
