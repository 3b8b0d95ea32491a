"""The plan of an experiment, rows that resume, `make gpu`, and chapters outside the clone."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
import zipfile
from itertools import product
from pathlib import Path
from unittest.mock import patch

import pytest
import small_paper
from PIL import Image

from abc_cct.comparison.adversarial import Translation
from abc_cct.data.turntable import draw_turntable
from abc_cct.experiments.harness import read_rows
from abc_cct.experiments.named import find_experiment
from abc_cct.learners.trainer import Trainer
from abc_cct.runtime.defaults import EXPERIMENTS

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A data folder in which drawn products take the place of COIL-100 and of mini-ImageNet."""
    folder, job = tmp_path_factory.mktemp("data"), draw_turntable(4, views=8)
    (splits := folder / "splits/coil-100").mkdir(parents=True)
    for name, part in {"catalog": job.catalog, "pool-truth": job.pool, "test": job.test}.items():
        lines = ["path,label,azimuth,elevation"]
        for number, (picture, label) in enumerate(zip(part.pictures, part.labels, strict=True)):
            path = (
                folder
                / "mini-imagenet"
                / ("test" if name == "test" else "train")
                / label
                / f"{name}{number}.png"
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            picture.decode().resize((32, 32)).save(path)
            lines.append(f"{os.path.relpath(path, splits)},{label},{picture.angles[0]},0")
        (splits / f"{name}.csv").write_text("\n".join(lines))
    return folder


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has collapsed", "ignore:this summary")
@pytest.mark.parametrize(
    ("experiment", "row", "steps"),
    [
        ("abc", "coil-100/abc-global/0", 24),
        ("cct", "mini-imagenet/20/code", 12),
        ("cct", "mini-imagenet/supervised", 24),
        ("cct-claim", "mini-imagenet/20/direct/0", 24),
    ],
)
def test_a_killed_row_resumes_and_ends_as_an_unbroken_one(
    data, tiny_vit, tmp_path, monkeypatch, experiment, row, steps
):
    monkeypatch.setenv("ABC_CCT_DATA", str(data))
    command = [
        str(tiny_vit),
        "reproduce",
        experiment,
        "--scale",
        "paper",
        "--steps",
        str(steps),
        "--only",
        row,
        "-o",
    ]
    broken, whole, saves = tmp_path / "broken", tmp_path / "whole", set()
    with subprocess.Popen(
        [sys.executable, small_paper.__file__, *command, broken, "--checkpoint-every", "0"]
    ) as process:
        while len(saves) < steps // 2 and process.poll() is None:
            saves |= {path.stat().st_mtime_ns for path in broken.glob("*/*/0.safetensors")}
            time.sleep(0.001)
        process.kill()
    assert not list(broken.glob("*.json"))

    owner, name = (Translation, "_step") if row.endswith(("code", "direct/0")) else (Trainer, "step")
    with patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as step:
        assert small_paper.run(*command, str(broken)) == 0
    assert 0 < step.call_count <= steps // 2 and small_paper.run(*command, str(whole)) == 0

    (resumed,), (unbroken,) = (read_rows(*folder.iterdir()).values() for folder in (broken, whole))
    for figures in (resumed["figures"], unbroken["figures"]):
        figures.pop("seconds", None)
        figures["curve"] = [point[1:] for point in figures.get("curve", [])]  # Without the seconds.
    assert resumed["figures"] == unbroken["figures"] and "weights" in resumed["figures"]
    assert resumed["took"] is None and unbroken["took"] > 0


def test_the_paper_scale_has_the_published_settings():
    protocol = next(iter(find_experiment("abc", "paper").rows("paper").values())).args[2]
    settings = protocol.settings
    assert settings["steps"] > 50_000 and settings["unlabeled_batch"] == 7 * settings["labeled_batch"]


@pytest.mark.parametrize("scale", ["smoke", "cpu", "paper"])
def test_every_experiment_has_a_plan_that_needs_no_gpu_or_data(cli, tmp_path, monkeypatch, scale):
    monkeypatch.delenv("ABC_CCT_DATA", raising=False)
    results = {
        name: cli("reproduce", name, "--scale", scale, "--dry-run", "-o", tmp_path) for name in EXPERIMENTS
    }
    for name, result in results.items():
        assert "Assumed: " in result.out if result.status == 0 else f"the scale of {name}" in result.err, name
    assert not list(tmp_path.iterdir()) and results["abc"].out.startswith("to run ")
    assert ("run `abc-cct download coil-100`" in results["abc"].out) == (scale != "smoke")
    assert ("run `abc-cct download stl-10`" in results["cct"].out) == (scale == "paper")


def test_steps_and_seeds_change_the_rows_and_stored_ones_give_the_hours(cli, tmp_path):
    def run(*more):
        return cli("reproduce", "abc-scratch", "-o", tmp_path, *more).out

    assert run("--steps", 10, "--seeds", 2).count('"steps": 10') == 6
    stored = tmp_path / "abc-smoke-10-steps.json"
    stored.write_text(re.sub(r'"took": [\d.]+', '"took": 0.0', stored.read_text()))  # As on a fast machine.
    more = run("--steps", 10, "--seeds", 3, "--dry-run")
    assert "6 stored, 3 to run" in more and "Timed: " in more and "Assumed" not in more
    assert "3 to run" in run("--dry-run") and list(tmp_path.iterdir()) == [stored]
    assert "no steps or seeds" in cli("reproduce", "peers", "--steps", 5).err


@pytest.mark.slow
def test_make_gpu_is_rehearsed_on_the_pretend_gpu(tmp_path):
    few = os.environ | {"PYTEST_ADDOPTS": "-k non_finite"}  # The rest of those tests run beside this one.
    command = [sys.executable, "-m", "tools.check_gpu", "--pretend", "-o", tmp_path]
    printed = subprocess.check_output(command, cwd=ROOT, env=few, text=True)
    assert printed.endswith("tests: done\nbenchmarks: done\ntraining: done\n")
    stored = read_rows(tmp_path / "abc-smoke.json") | read_rows(tmp_path / "speed-paper.json")
    assert len(stored) == 3 + 7 and all("a pretend GPU" in row["hardware"] for row in stored.values())
    assert stored["FixMatch step"]["figures"]["compiled"]


def test_make_gpu_keeps_to_its_time_and_gives_an_unfinished_piece_another_turn():
    tool, spent = runpy.run_path(ROOT / "tools/check_gpu.py"), []

    def endless_but_the_tests(command, timeout):
        spent.append((command, 60 if command == "tests" else timeout))
        if command != "tests":
            raise subprocess.TimeoutExpired(command, timeout)
        return subprocess.CompletedProcess(command, 1)

    with (
        patch("subprocess.run", endless_but_the_tests),
        patch("time.monotonic", lambda: sum(each for _, each in spent)),
    ):
        endings = tool["run"](tool["TURNS"], {piece: piece for piece in tool["PIECES"]})
    assert endings == {"tests": "failed", "benchmarks": "unfinished", "training": "unfinished"}
    assert [piece for piece, _ in spent].count("training") == 2
    assert max(each for _, each in spent) < 600 and sum(each for _, each in spent) == 25 * 60


def code_of(notebook):
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def test_no_chapter_or_guide_reads_a_file_of_the_clone():
    pages = [*ROOT.glob("nbs/[0-9]_*/*.ipynb"), *ROOT.glob("nbs/guide/*.ipynb")]
    assert (
        pages and [page.name for page in pages if re.search(r"""["']\.\./""", "".join(code_of(page)))] == []
    )


@pytest.mark.slow
def test_the_hosted_page_and_the_verdicts_run_outside_the_clone(tmp_path):
    """The package is copied as pip would install it. COIL-100 is local noise, and the network is tiny."""
    shutil.copytree(ROOT / "abc_cct", tmp_path / "installed/abc_cct")
    (tmp_path / "empty").mkdir()
    with zipfile.ZipFile(archive := tmp_path / "coil.zip", "w") as files:
        for number, azimuth in product(range(1, 101), range(0, 360, 5)):
            with files.open(f"coil-100/obj{number}__{azimuth}.png", "w") as file:
                Image.frombytes("RGB", (2, 2), os.urandom(12)).save(file, "png")
    pages = ["guide/hosted", "1_abc/13_verdict", "2_cct_net/12_verdict"]
    cells = [cell for page in pages for cell in code_of(ROOT / f"nbs/{page}.ipynb") if "%pip" not in cell]
    set_up = f"""
from abc_cct.data import datasets
from abc_cct.experiments import abc_runs
assert "installed" in abc_runs.__file__
datasets._ARCHIVES["coil-100"] = {{{archive.as_uri()!r}: None}}
abc_runs.PAPER_SIZE, abc_runs.PAPER_BACKBONE = 16, "test_resnet"
"""
    program = "\n".join([set_up, *cells]).replace('"4000"', '"4"')
    bare = {key: value for key, value in os.environ.items() if key != "ABC_CCT_DATA"}
    bare |= {"PYTHONPATH": str(tmp_path / "installed"), "MPLBACKEND": "Agg"}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path / "empty", env=bare, text=True
    )
    assert "| ABC (global) |" in printed and "| Supervised |" in printed
