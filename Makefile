PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# These reach the commands through the environment, so that the shell interprets no character in them.
override PDFS := $(value PDFS)
override TORCH_INDEX := $(value TORCH_INDEX)
export PDFS TORCH_INDEX

.PHONY: install demo test docs

install: .venv/.installed

# Only torch itself comes from TORCH_INDEX. Such an index lacks the pinned versions of torch's dependencies,
# so the second pip command takes those from the usual index.
.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX),$(PIP_INSTALL) --no-deps --index-url "$$TORCH_INDEX" torch)
	$(PIP_INSTALL) --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python pipelines/demo.py $${PDFS:+--pdfs "$$PDFS"}

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

docs: install
	$(BIN)/python docs/make_reference.py
