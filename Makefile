# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lab export notebooks picture site hooks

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

# The README's picture is the first figure of the book's front page.
picture:
	$(MAKE) notebooks NOTEBOOKS=nbs/index.ipynb
	$(BIN)/python tools/first_figure.py nbs/index.ipynb nbs/curriculum.png

# Uses the Quarto on the PATH, or else installs one. The site is _docs/index.html.
site: .venv/has-dev
	command -v quarto || $(BIN)/python -m pip install --quiet quarto-cli
	PATH="$(CURDIR)/$(BIN):$$PATH" python tools/build_site.py

hooks: .venv/has-dev
	git config core.hooksPath tools/hooks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: settings.ini setup.py constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".$(if $(filter library,$*),,[$*])"
	touch $@
