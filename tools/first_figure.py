"""Copy a notebook's first stored figure to a file: `python tools/first_figure.py NOTEBOOK PNG`."""

import base64
import json
import sys
from pathlib import Path


def first_figure(notebook: Path) -> bytes:
    cells = json.loads(notebook.read_bytes())["cells"]
    shown = (output.get("data", {}) for cell in cells for output in cell.get("outputs", []))
    return base64.b64decode("".join(next(data["image/png"] for data in shown if "image/png" in data)))


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(first_figure(Path(sys.argv[1])))
