# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lab export notebooks picture hooks

demo: .venv/has-library
	$(BIN)/abc-cct demo

test: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/check_exports.py
	cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && export ABC_CCT_CACHE="$$cache" TQDM_DISABLE=1 && \
		OMP_NUM_THREADS=1 MPLBACKEND=Agg $(BIN)/nbdev_test --n_workers 2 && $(BIN)/pytest

lab: .venv/has-lab
	$(BIN)/jupyter lab nbs/index.ipynb

export: .venv/has-dev
	$(BIN)/nbdev_export

# Runs NOTEBOOKS, or all of them, and stores their outputs.
notebooks: export
	PATH="$(CURDIR)/$(BIN):$$PATH" python tools/run_notebooks.py $(NOTEBOOKS)

# The README's picture is the tour's first figure.
picture:
	$(MAKE) notebooks NOTEBOOKS=nbs/index.ipynb
	$(BIN)/python tools/first_figure.py nbs/index.ipynb nbs/curriculum.png

hooks: .venv/has-dev
	git config core.hooksPath tools/hooks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: settings.ini setup.py constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".$(if $(filter library,$*),,[$*])"
	touch $@
