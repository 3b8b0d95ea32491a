import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_a_wheel_from_the_source_distribution_holds_the_library_and_needs_no_nbdev(tmp_path):
    for name in ["settings.ini", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "abc_cct", tmp_path / "abc_cct")
    subprocess.run([sys.executable, "-m", "build", "--outdir", "."], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        sources = {name: wheel.read(name).decode() for name in wheel.namelist()}
    assert {path.relative_to(ROOT).as_posix() for path in ROOT.glob("abc_cct/**/*.py")} <= sources.keys()
    development_only = (
        r"^\s*(import|from) (nbdev|fastcore|execnb|playwright|pytest|IPython)|^(import|from) transformers"
    )
    assert [name for name, text in sources.items() if re.search(development_only, text, re.MULTILINE)] == []


def test_the_export_check_catches_each_fault(tmp_path):
    faults = runpy.run_path(ROOT / "tools/check_exports.py")["faults"]
    assert faults(tmp_path) == ["no notebooks found under nbs/"]
    shutil.copy(ROOT / "settings.ini", tmp_path)
    for folder in ("nbs", "abc_cct"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "abc_cct/orphan.py").write_text("")
    (tmp_path / "abc_cct/cli.py").write_text("")
    index = json.loads((tmp_path / "nbs/index.ipynb").read_text(encoding="utf-8"))
    index["cells"][1]["source"] = ["!false"]
    (tmp_path / "nbs/index.ipynb").write_text(json.dumps(index))
    orphan, stale, shell = faults(tmp_path)
    assert "orphan.py has no notebook" in orphan and "cli.py differs" in stale and "index.ipynb" in shell


def prose(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".md":
        return text
    return "".join("".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "markdown")


@pytest.mark.parametrize("pattern", ["*.md", "data_cards/*.md", "nbs/**/*.ipynb"])
def test_links_lead_somewhere(pattern):
    links = [
        os.path.normpath(page.parent / target)
        for page in ROOT.glob(pattern)
        for target in re.findall(r"\]\(([\w./-]+)\)", prose(page))
    ]
    assert links and [link for link in links if not Path(link).exists()] == []


def test_the_readme_example_runs(job, tmp_path, monkeypatch):
    for ours, theirs in [("catalog", "catalog"), ("pool", "photos")]:
        shutil.copytree(job / ours, tmp_path / theirs)
    shutil.copy(job / "test/0000.jpg", tmp_path / "shelf.jpg")
    monkeypatch.chdir(tmp_path)
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1], {}
    )
    assert (tmp_path / "model/model.json").exists()


def test_the_readme_shows_the_tours_picture():
    first_figure = runpy.run_path(ROOT / "tools/first_figure.py")["first_figure"]
    assert first_figure(ROOT / "nbs/index.ipynb") == (ROOT / "nbs/curriculum.png").read_bytes(), (
        "run `make picture`"
    )


def test_every_notebook_can_be_reached_from_the_tour():
    reached, waiting = set(), [ROOT / "nbs/index.ipynb"]
    while waiting:
        if (page := waiting.pop().resolve()) not in reached:
            reached.add(page)
            waiting += [
                page.parent / target for target in re.findall(r"\]\(([\w./-]+\.ipynb)\)", prose(page))
            ]
    assert {
        path.resolve() for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts
    } - reached == set()


def test_the_hook_commits_a_clean_notebook_and_leaves_unstaged_work(tmp_path):
    def git(*arguments):
        settings = [
            "-c",
            "core.hooksPath=tools/hooks",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.org",
        ]
        return subprocess.check_output(["git", *settings, *arguments], cwd=tmp_path)

    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    clean = (ROOT / "nbs/index.ipynb").read_text(encoding="utf-8")
    dirty = clean.replace('"execution_count": null', '"execution_count": 7')
    (notebook := tmp_path / "my thé.ipynb").write_text(dirty, encoding="utf-8")
    git("init", "-q")
    git("add", notebook.name)
    notebook.write_text("unstaged")
    git("commit", "-qm", "Add a notebook")
    assert (
        dirty != clean == git("show", f"HEAD:{notebook.name}").decode() and notebook.read_text() == "unstaged"
    )
