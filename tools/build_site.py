"""Render the notebooks, with their stored outputs, as a site in `_docs/`: `python tools/build_site.py`.

Quarto works on a copy in `_proc/`, so nothing in the repository is run or rewritten.
"""

import ast
import inspect
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name

import nbformat

NBDEV_ONLY = re.compile(r"^# ?\| ?(default_exp .*|notest|slow)$\n?", re.MULTILINE)
HIDDEN = re.compile(r"^# ?\| ?hide$", re.MULTILINE)
EXPORT = re.compile(r"^# ?\| ?export\b *(.*)$", re.MULTILINE)


def is_imports(source: str) -> bool:
    statements = ast.parse(re.sub(r"(?m)^%.*", "magic", source)).body
    return bool(statements) and all(isinstance(each, ast.Import | ast.ImportFrom) for each in statements)


def for_quarto(source: Path) -> nbformat.NotebookNode:
    """Turn the heading into a title, and nbdev's directives into a caption that names the cell's module.

    Cells of imports are folded.
    """
    notebook = nbformat.read(source, as_version=4)
    title, summary, rest = re.match(r"# (.*)\s+((?:> .*\n?)+)([\s\S]*)", notebook.cells[0].source).groups()
    notebook.cells[0].source = f"# {title}\n\n::: {{.lead}}\n{summary.replace('> ', '')}\n:::\n{rest}"
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    default = "".join(re.findall(r"# ?\| ?default_exp (\S+)", "\n".join(cell.source for cell in code)))

    def caption(export: re.Match[str]) -> str:
        return f"#| filename: abc_cct/{(export[1] or default).replace('.', '/')}.py"

    for cell in code:
        cell.source = EXPORT.sub(caption, NBDEV_ONLY.sub("", cell.source))
        if is_imports(cell.source):
            body = re.sub(r"(?m)^# ?\| ?(filename|code-fold):.*\n", "", cell.source)
            cell.source = f"#| code-fold: true\n#| code-summary: Imports\n{body}"
    notebook.cells = [
        cell for cell in notebook.cells if cell.source.strip() and not HIDDEN.search(cell.source)
    ]
    return notebook


def entry(name: str, value: object, level: int) -> Iterator[str]:
    """Yield the heading, signature and docstring of a function or class, and those of its own methods."""
    yield f"{'#' * level} `{name}`"
    if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
        signature = inspect.signature(value).replace(return_annotation=inspect.Signature.empty)
        bare = [
            each.replace(annotation=each.empty)
            for each in signature.parameters.values()
            if each.name != "self"
        ]
        shown = re.sub(r"<function .*? at 0x\w+>", "...", str(signature.replace(parameters=bare)))
        yield f"```python\n{name}{shown}\n```"
    yield inspect.getdoc(value) or ""
    for member in sorted(dir(value)) if inspect.isclass(value) else []:
        found = getattr(value, member)
        function = found.fget if isinstance(found, property) else found
        is_ours = inspect.isroutine(function) and str(getattr(function, "__module__", "")).startswith(
            "abc_cct"
        )
        if is_ours and not member.startswith(("_", "set_")):
            yield from entry(f"{name}.{member}", found, level + 1)


def reference(root: Path) -> str:
    """Return a page of the public classes and functions, which `tests/released.txt` lists."""
    names = re.findall(r"(?m)^abc_cct[\w.]+", (root / "tests/released.txt").read_text(encoding="utf-8"))
    parts = ["# Reference", "These are the names that the README and the guide show. Others may change."]
    for name in sorted(names, key=lambda name: (name.count(".") > 1, name.lower())):
        home, _, last = name.rpartition(".")
        if home not in names:
            heading, *rest = entry(last, resolve_name(name), level=2)
            parts += [heading, f"`from {home} import {last}`", *rest]
    return "\n\n".join(parts) + "\n"


def stage(root: Path, copy: Path) -> None:
    """Copy the pages in the repository's layout, so that their relative links hold."""
    shutil.copytree(root / "tools/site", copy)
    shutil.copytree(root / "nbs", copy / "nbs", ignore=shutil.ignore_patterns(".*"))
    shutil.copytree(root / "data_cards", copy / "data_cards")
    shutil.copy(root / "README.md", copy / "index.md")
    (copy / "reference.md").write_text(reference(root), encoding="utf-8")
    for name in ("CHANGELOG.md", "CONTRIBUTING.md", "LICENSE"):
        shutil.copy(root / name, copy)
    for page in copy.glob("nbs/**/*.ipynb"):
        nbformat.write(for_quarto(page), page)


if __name__ == "__main__":
    for folder in ("_proc", "_docs"):
        shutil.rmtree(folder, ignore_errors=True)
    stage(Path.cwd(), Path("_proc"))
    subprocess.run(["quarto", "render", "_proc"], check=True)
    Path("_proc/_site").rename("_docs")
