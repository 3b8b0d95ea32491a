"""Run notebooks and store their outputs: `python tools/run_notebooks.py [NOTEBOOK...]`."""

import os
import re
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbdev.clean import clean_nb

SKIPPED = re.compile(r"^#\s*\|\s*(notest|slow|eval:\s*false)\s*$", re.MULTILINE)
SMALL_FIGURES = "--InlineBackend.rc={'figure.dpi': 80}"


def run(path: Path) -> None:
    """Execute all but the flagged cells, and keep results and figures but not progress bars."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook, timeout=600, resources={"metadata": {"path": path.parent}}, extra_arguments=[SMALL_FIGURES]
    )
    client.reset_execution_trackers()
    with client.setup_kernel():
        for index, cell in enumerate(notebook.cells):
            if cell.cell_type == "code" and not SKIPPED.search(cell.source):
                client.execute_cell(cell, index)
                cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    clean_nb(notebook)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ["ABC_CCT_PRECISION"] = "float32"  # As in the tests.
    everything = (path for path in Path("nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
    for path in [Path(name) for name in sys.argv[1:]] or sorted(everything):
        print(path, flush=True)
        run(path)
