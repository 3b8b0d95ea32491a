"""Check what `nbdev_test` lets pass: no notebooks, a stale export, an orphaned module, a hidden cell."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


def modules(root: Path) -> dict[Path, bytes]:
    paths = [*root.glob("abc_cct/**/*.py"), *root.glob("abc_cct/pages/templates/*")]
    return {path.relative_to(root): path.read_bytes() for path in paths}


def export_faults(root: Path) -> Iterator[str]:
    """Export into an empty folder, since nbdev never deletes a module, and compare."""
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(root / "nbs", Path(scratch, "nbs"))
        shutil.copy(root / "settings.ini", scratch)
        subprocess.run([Path(sys.executable).with_name("nbdev_export")], cwd=scratch, check=True)
        shutil.copytree(root / "nbs/internals/pages/templates", Path(scratch, "abc_cct/pages/templates"))
        fresh, stored = modules(Path(scratch)), modules(root)
    for path in sorted(stored.keys() - fresh.keys()):
        yield f"{path} has no notebook"
    for path in sorted(fresh):
        if stored.get(path) != fresh[path]:
            yield f"{path} differs from its notebook: run `make export`"


def cell_faults(notebook: Path) -> Iterator[str]:
    for cell in json.loads(notebook.read_text(encoding="utf-8"))["cells"]:
        lines = "".join(cell["source"]).splitlines() if cell["cell_type"] == "code" else []
        if any(line.lstrip().startswith("!") or "nbdev_export(" in line for line in lines):
            yield f"{notebook} has a cell whose failure nbdev_test would not report"


def faults(root: Path) -> list[str]:
    notebooks = [path for path in (root / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    if not notebooks:
        return ["no notebooks found under nbs/"]
    return [*export_faults(root), *(fault for notebook in notebooks for fault in cell_faults(notebook))]


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path.cwd())) or None)
