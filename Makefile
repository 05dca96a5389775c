PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
EXTRAS := '.[dask,dev,minari,shap]'
LOWEST := build/lowest

.PHONY: demo test test-lowest lint docs wheel gpu notebooks build/typed

demo: .venv/installed
	$(BIN)/nested-q demo --report nested-q-demo.html

# A GPU draws other random numbers than those that the seeded tests were written for. It has its own target.
test: .venv/installed-extras
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest --numprocesses 2

# The tests on the lowest versions that pyproject.toml states, in an environment of their own. ARGS go to pytest.
# EXCEPT=torch takes that library from constraints.txt instead, since its floor may bring gigabytes of CUDA.
test-lowest: $(LOWEST)/bin/python
	sed -nE '/^dependencies/,/^dev = /p' pyproject.toml | grep -oE '"[^" ]+>=[0-9.]+' \
		| sed -E 's/"|\[.*\]//g; s/>=/==/' | grep -v '^$(EXCEPT)==' > $(LOWEST)/constraints.txt
	sed -n '/^$(EXCEPT)==/p' constraints.txt >> $(LOWEST)/constraints.txt
	$(LOWEST)/bin/python -m pip install --quiet --constraint $(LOWEST)/constraints.txt --editable $(EXTRAS)
	$(LOWEST)/bin/python -m pytest $(ARGS)

$(LOWEST)/bin/python:
	$(PYTHON) -m venv $(LOWEST)

# mypy, import-linter and mkdocstrings do not follow the package-dir mapping, so they read a copy in the installed layout.
build/typed:
	rm -rf $@ && mkdir -p $@
	cp -Rp nested_q pyproject.toml $@/ && cp -Rp approximators envs $@/nested_q/

lint: .venv/installed-extras build/typed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy -p nested_q
	cd build/typed && ../../$(BIN)/lint-imports --no-cache --no-logo

docs: .venv/installed-extras build/typed
	$(BIN)/mkdocs build

wheel: .venv/installed-extras
	.ci/check-wheel

# It installs nothing, since a machine with a GPU often has its own torch and no network. PYTHON needs this
# package, pytest, pytest-xdist, hypothesis, statsmodels and tabulate.
gpu:
	$(PYTHON) -m pytest -m cuda --numprocesses 6 $$(grep -rl --include='test_*.py' mark.cuda tests)
	$(PYTHON) -m benchmarks.speed --only gpu

notebooks: .venv/installed-extras
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter execute --inplace notebooks/*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/installed-extras: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) $(EXTRAS)
	touch $@ .venv/installed
