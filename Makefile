# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
# Tests run in so many processes of one thread each. Each may need 3 GB of memory.
WORKERS ?= 2
# `make quick` checks what differs from this commit.
BASE ?= $(shell git merge-base HEAD origin/main 2>/dev/null || git merge-base HEAD main)

# With one precision, a notebook's result does not depend on the processor.
# The two MALLOC settings do for notebooks what `keep_freed_memory` does for the command.
TESTING := ABC_CCT_PRECISION=float32 OMP_NUM_THREADS=1 MPLBACKEND=Agg TQDM_DISABLE=1 PYTHONDONTWRITEBYTECODE= \
	MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=536870912

.PHONY: demo test quick gpu style package test-notebooks lab export notebooks picture site hooks

demo: .venv/has-library
	$(BIN)/abc-cct demo

# Everything, with an empty cache. The package is checked while the notebooks run.
test: style
	cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && export ABC_CCT_CACHE="$$cache" XDG_STATE_HOME="$$cache" $(TESTING) && \
		$(MAKE) --jobs 2 package test-notebooks && \
		$(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal --durations 15

# Only what changed, with the user's own cache.
quick: export style
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(TESTING) $(BIN)/python tools/check_changes.py $(BASE)

# The GPU's tests, its benchmarks and ABC's main comparison, in 25 minutes.
gpu: .venv/has-dev
	$(BIN)/python -m tools.check_gpu

style: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

package: .venv/has-dev
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python tools/check_exports.py

test-notebooks: .venv/has-dev
	$(BIN)/nbdev_test --n_workers $(WORKERS)

lab: .venv/has-lab
	$(BIN)/jupyter lab nbs/index.ipynb

export: .venv/has-dev
	$(BIN)/nbdev_export
	cp -R nbs/internals/pages/templates abc_cct/pages/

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
