"""Render the notebooks, with their stored outputs, as a site in `_docs/`: `python tools/build_site.py`.

Quarto works on a copy in `_proc/`, so nothing in the repository is run or rewritten.
"""

import re
import shutil
import subprocess
from pathlib import Path

import nbformat

NBDEV_ONLY = re.compile(r"^# ?\| ?(default_exp .*|notest|slow)$\n?", re.MULTILINE)
HIDDEN = re.compile(r"^# ?\| ?hide$", re.MULTILINE)
EXPORT = re.compile(r"^# ?\| ?export\b *(.*)$", re.MULTILINE)


def for_quarto(source: Path) -> nbformat.NotebookNode:
    """Turn the heading into a title, and nbdev's directives into a caption that names the cell's module."""
    notebook = nbformat.read(source, as_version=4)
    title, summary, rest = re.match(r"# (.*)\s+((?:> .*\n?)+)([\s\S]*)", notebook.cells[0].source).groups()
    notebook.cells[0].source = f"# {title}\n\n::: {{.lead}}\n{summary.replace('> ', '')}\n:::\n{rest}"
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    default = "".join(re.findall(r"# ?\| ?default_exp (\S+)", "\n".join(cell.source for cell in code)))

    def caption(export: re.Match[str]) -> str:
        return f"#| filename: abc_cct/{(export[1] or default).replace('.', '/')}.py"

    for cell in code:
        cell.source = EXPORT.sub(caption, NBDEV_ONLY.sub("", cell.source))
    notebook.cells = [
        cell for cell in notebook.cells if cell.source.strip() and not HIDDEN.search(cell.source)
    ]
    return notebook


def stage(root: Path, copy: Path) -> None:
    """Copy the pages in the repository's layout, so that their relative links hold."""
    shutil.copytree(root / "tools/site", copy)
    shutil.copytree(root / "nbs", copy / "nbs", ignore=shutil.ignore_patterns(".*"))
    shutil.copytree(root / "data_cards", copy / "data_cards")
    shutil.copy(root / "README.md", copy / "index.md")
    for name in ("CONTRIBUTING.md", "LICENSE"):
        shutil.copy(root / name, copy)
    for page in copy.glob("nbs/**/*.ipynb"):
        nbformat.write(for_quarto(page), page)


if __name__ == "__main__":
    for folder in ("_proc", "_docs"):
        shutil.rmtree(folder, ignore_errors=True)
    stage(Path.cwd(), Path("_proc"))
    subprocess.run(["quarto", "render", "_proc"], check=True)
    Path("_proc/_site").rename("_docs")
