PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint gpu notebooks

demo: .venv/installed
	$(BIN)/nested-q demo

test: .venv/installed-extras
	$(BIN)/python -m pytest --numprocesses 2

# mypy does not follow the package-dir mapping, so it reads a tree of links.
lint: .venv/installed-extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed/nested_q
	ln -s $(CURDIR)/nested_q/* $(CURDIR)/approximators $(CURDIR)/envs build/typed/nested_q/
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy -p nested_q

gpu: .venv/installed-extras
	$(BIN)/python -m pytest -m cuda
	$(BIN)/python -m benchmarks.speed --only gpu

notebooks: .venv/installed-extras
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter execute --inplace notebooks/*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/installed-extras: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dask,dev,minari,shap]'
	touch $@ .venv/installed
