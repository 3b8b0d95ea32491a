"""Test what differs from a commit: `python tools/check_changes.py COMMIT`.

It runs the changed notebooks, and the test files that changed or that import from a changed module. It
does not follow imports further, since every test would then be chosen, and it leaves out the slow tests.
"""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

BIN = Path(sys.executable).parent
NOTHING_TO_RUN = 5  # The exit status of pytest.
# Modules that tests reach by another name, or only through the command.
ALIASES = {
    "abc_cct.recognizer.recognizer": "abc_cct.Recognizer",
    "abc_cct.comparison.comparator": "abc_cct.Comparator",
}
COMMANDS = ("abc_cct/cli.py", "abc_cct/commands/")


def changed_files(base: str) -> list[Path]:
    """The files that differ from `base`, committed or not, and still exist."""
    listings = [
        ["diff", "--name-only", "-z", base, "--"],
        ["ls-files", "--others", "--exclude-standard", "-z"],
    ]
    names = b"".join(subprocess.check_output(["git", *each]) for each in listings).split(b"\0")
    return sorted(path for name in names if (path := Path(os.fsdecode(name))).is_file())


def imported(test: Path) -> set[str]:
    """The dotted names that a file imports, and the modules that it imports them from."""
    names = set()
    for node in ast.walk(ast.parse(test.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{each.name}" for each in node.names)}
        elif isinstance(node, ast.Import):
            names |= {each.name for each in node.names}
    return names


def chosen_tests(changed: list[Path]) -> list[Path]:
    sources = [path.relative_to("tests") if path.parent.name == "tests" else path for path in changed]
    modules = {".".join(path.with_suffix("").parts) for path in sources if path.suffix == ".py"}
    modules |= {ALIASES[name] for name in modules & ALIASES.keys()}
    tests = {path for path in Path("tests").glob("test_*.py") if path in changed or imported(path) & modules}
    if any(path.as_posix().startswith(COMMANDS) for path in changed):
        tests.add(Path("tests/test_cli.py"))
    if any(path.suffix in (".md", ".ipynb") or path.parts[0] == "tools" for path in changed):
        tests.add(Path("tests/test_project.py"))  # The links, the map and these tools.
    return sorted(tests)


def main(base: str) -> int:
    changed = changed_files(base)
    notebooks, tests = [path for path in changed if path.suffix == ".ipynb"], chosen_tests(changed)
    print(
        f"Notebooks: {len(notebooks)}. Test files: {', '.join(path.stem for path in tests) or 'none'}.",
        flush=True,
    )
    names = "|".join(re.escape(path.name) for path in notebooks)
    if (
        notebooks
        and subprocess.run([BIN / "nbdev_test", "--file_re", f"^({names})$", "--n_workers", "2"]).returncode
    ):
        return 1
    status = subprocess.run([BIN / "pytest", "-qx", "-m", "not slow", *tests]).returncode if tests else 0
    return 0 if status == NOTHING_TO_RUN else status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
