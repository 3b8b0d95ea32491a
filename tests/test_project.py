import json
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from itertools import pairwise
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def git(folder, *arguments):
    settings = ["core.hooksPath=tools/hooks", "user.name=test", "user.email=test@example.org"]
    options = [word for setting in settings for word in ("-c", setting)]
    return subprocess.check_output(["git", *options, *arguments], cwd=folder)


@pytest.mark.slow
def test_a_wheel_from_the_source_distribution_holds_the_library_and_needs_no_nbdev(tmp_path):
    for name in ["settings.ini", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "abc_cct", tmp_path / "abc_cct")
    subprocess.run([sys.executable, "-m", "build", "--outdir", "."], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        sources = {name: wheel.read(name).decode() for name in wheel.namelist()}
    files = [
        *ROOT.glob("abc_cct/**/*.py"),
        *ROOT.glob("abc_cct/pages/templates/*"),
        *ROOT.glob("abc_cct/results/*-cpu.json"),
    ]
    assert {path.relative_to(ROOT).as_posix() for path in files} <= sources.keys()
    development_only = (
        r"^\s*(import|from) (nbdev|fastcore|execnb|playwright|pytest|IPython)|^(import|from) transformers"
    )
    assert [name for name, text in sources.items() if re.search(development_only, text, re.MULTILINE)] == []


@pytest.mark.slow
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


def test_the_quick_target_finds_what_changed_and_the_tests_that_import_it(tmp_path, monkeypatch):
    tool = runpy.run_path(ROOT / "tools/check_changes.py")
    monkeypatch.chdir(tmp_path)
    files = {
        "abc_cct/runtime/cache.py": "",
        "abc_cct/runtime/bundles.py": "",
        "tests/test_cache.py": "from abc_cct.runtime import cache",
        "tests/test_bundles.py": "from abc_cct.runtime.bundles import Format",
        "tests/test_model.py": "def test():\n    from abc_cct import Recognizer",
        "tests/test_deleted.py": "",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    git(tmp_path, "init", "-q")
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "-qm", "Begin")

    def chosen():
        return [path.stem for path in tool["chosen_tests"](tool["changed_files"]("HEAD"))]

    assert chosen() == []
    Path("abc_cct/runtime/cache.py").write_text("changed")
    Path("tests/test_deleted.py").unlink()
    Path("tests/test_new thé.py").write_text("")
    assert chosen() == ["test_cache", "test_new thé"]
    assert tool["chosen_tests"]([Path("abc_cct/recognizer/recognizer.py")]) == [Path("tests/test_model.py")]


def prose(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".md":
        return text
    return "\n".join("".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "markdown")


def without_code(text):
    return re.sub(r"`+[^`]*`+|\$+[^$]*\$+", "", text)


def leads_somewhere(target, anchor):
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor.lower() in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("pattern", ["*.md", "data_cards/*.md", "nbs/**/*.ipynb"])
def test_links_lead_somewhere(pattern):
    links = [
        (page, page.parent / target if target else page, anchor)
        for page in ROOT.glob(pattern)
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", without_code(prose(page)))
    ]
    assert links and [link for link in links if not leads_somewhere(*link[1:])] == []


CHAPTERS = sorted(ROOT.glob("nbs/[0-9]_*/*.ipynb"))


@pytest.mark.parametrize(
    ("chapter", "following"),
    [*pairwise([*CHAPTERS, ROOT / "nbs/guide/own_photos.ipynb"])],
    ids=lambda path: path.stem,
)
def test_a_chapter_has_its_number_a_figure_a_place_on_the_map_and_a_link_to_the_next(chapter, following):
    text, front = prose(chapter), prose(ROOT / "nbs/index.ipynb")
    title = text.splitlines()[0].removeprefix("# ")
    assert title.startswith(f"{chapter.parent.name[0]}.{int(chapter.name[:2])} ")
    assert '"image/png"' in chapter.read_text(encoding="utf-8")
    assert f"[{title}]({chapter.parent.name}/{chapter.name})" in front
    name, target = re.fullmatch(r"\*\*Next:\*\* \[(.*)\]\((.*)\)", text.splitlines()[-1]).groups()
    assert (chapter.parent / target).resolve() == following and prose(following).startswith(f"# {name}\n")


def test_the_site_is_staged_without_nbdevs_directives(tmp_path):
    runpy.run_path(ROOT / "tools/build_site.py")["stage"](ROOT, tmp_path / "site")
    pages = {page.name: page.read_text(encoding="utf-8") for page in tmp_path.glob("site/nbs/**/*.ipynb")}
    assert "filename: abc_cct/distances/sets.py" in pages["06_set_distances.ipynb"]
    assert [name for name, text in pages.items() if re.search(r'"# ?\| ?(?! |\w[\w-]*: )', text)] == []
    assert pages["06_set_distances.ipynb"].count("code-summary: Imports") == 2
    reference = (tmp_path / "site/reference.md").read_text(encoding="utf-8")
    assert (
        "### `Recognizer.save`" in reference and "```python\ntrain_abc(network, catalog, pool," in reference
    )
    assert "Return the best guess for each photo" in reference and " at 0x" not in reference


def test_the_readme_example_runs(job, tmp_path, monkeypatch):
    for ours, theirs in [("catalog", "catalog"), ("pool", "photos")]:
        shutil.copytree(job / ours, tmp_path / theirs)
    shutil.copy(job / "test/0000.jpg", tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1], {}
    )
    assert (tmp_path / "model/model.json").exists()


def test_the_readme_shows_the_front_pages_picture():
    first_figure = runpy.run_path(ROOT / "tools/first_figure.py")["first_figure"]
    assert first_figure(ROOT / "nbs/index.ipynb") == (ROOT / "nbs/curriculum.png").read_bytes(), (
        "run `make picture`"
    )


def test_every_notebook_can_be_reached_from_the_front_page():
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
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    clean = (ROOT / "nbs/index.ipynb").read_text(encoding="utf-8")
    dirty = clean.replace('"execution_count": null', '"execution_count": 7')
    (notebook := tmp_path / "my thé.ipynb").write_text(dirty, encoding="utf-8")
    git(tmp_path, "init", "-q")
    git(tmp_path, "add", notebook.name)
    notebook.write_text("unstaged")
    git(tmp_path, "commit", "-qm", "Add a notebook")
    assert dirty != clean == git(tmp_path, "show", f"HEAD:{notebook.name}").decode()
    assert notebook.read_text() == "unstaged"


def test_the_readmes_figures_are_the_stored_ones():
    from abc_cct.experiments.harness import stored_results

    stored = stored_results("evidence-cpu") | stored_results("accuracy-cpu")
    peers, readme = stored_results("peers-cpu"), (ROOT / "README.md").read_text(encoding="utf-8")
    lines = re.findall(r"^\| \[.*?\]\(data_cards/(\S+)\.md\): .*? \| (.*) \|$", readme, re.MULTILINE)
    assert len(lines) == 7
    for name, line in lines:
        cells = [cell.partition(" (")[0] for cell in line.split(" | ")]
        rows = [stored.get(f"{name} | {each}", {}) for each in ("SIFT", "SigLIP 2")]
        rows.append(peers.get(f"{name} | class token | Nearest catalog picture", {}))
        rivals = [row[key] for row in rows for key in ("accuracy", "by_name") if key in row]
        peer = max(
            (row["accuracy"] for key, row in peers.items() if key.startswith(f"{name} | ")), default=None
        )
        ours = (stored.get(name + end, {}).get("accuracy") for end in ("/no pool", "", " | thorough"))
        shares = [max(stored[name]["nearest"], *rivals), peer, *ours]
        assert cells == ["not run" if each is None else f"{100 * each:.1f}" for each in shares]
