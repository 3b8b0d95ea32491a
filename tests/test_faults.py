"""Real kills, a full disk, Ctrl-C and rival runs: the old model stays whole."""

import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from abc_cct import Recognizer
from abc_cct.cli import main
from abc_cct.nets.embedding import _CachedNetwork

# Runs the command in forks of one warm process, and sends each a signal at its n-th rename or deletion.
DYING = """
import os, sys
from abc_cct.cli import main
import abc_cct.recognizer.recognizer

number, folder, *arguments = sys.argv[1:]
for line in sys.stdin:
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    left = [int(line)]

    def die(event, details):
        if event in ("os.rename", "os.remove") and str(details[0]).startswith(folder):
            left[0] -= 1
            if left[0] == 0:
                os.kill(os.getpid(), int(number))

    sys.addaudithook(die)
    sys.stdout = sys.stderr
    os._exit(main(arguments))
"""


@pytest.fixture
def dying(monkeypatch):
    """Gives a function from n to the exit status."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    started = []

    def start(*arguments):
        command = [sys.executable, "-c", DYING, *map(str, arguments)]
        started.append(
            process := subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )

        def run(count):
            print(count, file=process.stdin, flush=True)
            return int(process.stdout.readline())

        return run

    yield start
    for process in started:
        process.communicate()


@pytest.fixture
def model(job, tiny_vit, tmp_path, monkeypatch):
    """A model of two products, and an empty cache."""
    monkeypatch.setenv("ABC_CCT_CACHE", str(tmp_path / "cache"))
    small = Recognizer(backbone=tiny_vit, size=28, device="cpu")
    small.fit([job / "catalog/0000.jpg", job / "catalog/0001.jpg"]).save(tmp_path / "model")
    shutil.rmtree(tmp_path / "cache")
    return tmp_path / "model"


@pytest.fixture
def fit(job, tiny_vit, model):
    return [
        "fit",
        job / "catalog",
        job / "test",
        "-o",
        model,
        "--backbone",
        tiny_vit,
        "--size",
        28,
        "--device",
        "cpu",
    ]


def products(model, job):
    loaded = Recognizer.load(model)
    assert loaded.predict(job / "catalog/0000.jpg") == "0000" and loaded.record_ is not None
    return len(loaded.classes_)


@pytest.mark.parametrize("command", ["fit", "add"])
def test_a_kill_at_any_step_of_saving_leaves_the_old_model_or_the_new(job, model, fit, dying, command):
    arguments = fit if command == "fit" else ["add", model, job / "catalog/0002.jpg"]
    run, seen = dying(signal.SIGKILL.value, model, *arguments), []
    old = shutil.copytree(model, model.with_name("old"))
    while (status := run(len(seen) + 1)) == -signal.SIGKILL:
        seen.append(products(model, job))
        shutil.copytree(old, model, dirs_exist_ok=True)  # What the kill left lying around stays.
    assert status == 0 and seen == sorted(seen) and {*seen} == {2, 3} and products(model, job) == 3
    assert not list(model.glob("*.partial")) and len(list(model.glob("predictor.*"))) == 1


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)], ids=["kill", "ctrl-c"]
)
def test_an_interrupted_fit_goes_on_from_the_cache(
    job, model, fit, dying, monkeypatch, capfd, number, status
):
    assert dying(number.value, model.with_name("cache"), *fit)(160) == status
    said = capfd.readouterr().err
    assert "Traceback" not in said and ("stopped" in said) == (status == 130) and products(model, job) == 2
    embedded, run = [], _CachedNetwork.run
    monkeypatch.setattr(
        _CachedNetwork, "run", lambda self, batch, keep: embedded.extend(batch) or run(self, batch, keep)
    )
    assert main([*map(str, fit)]) == 0 and 0 < len(embedded) < 30
    assert products(model, job) == 3


def abc_cct(*arguments, **options):
    command = [Path(sys.executable).with_name("abc-cct"), *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def test_a_disk_that_takes_no_more_leaves_the_old_model(job, model, fit):
    before = sorted(model.iterdir())
    process = abc_cct(*fit, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200)))
    said = process.communicate()[1]
    assert process.returncode == 2 and "without the cache" in said and f"cannot write {model}" in said
    assert sorted(model.iterdir()) == before and products(model, job) == 2


def test_two_adds_at_once_share_a_cache_and_both_count(job, model):
    pictures = job / "catalog/0002.jpg", job / "pool/0040.jpg"
    rivals = [abc_cct("add", model, picture, job / "test") for picture in pictures]
    said = [each.communicate()[1] for each in rivals]
    assert [each.returncode for each in rivals] == [0, 0], said
    assert products(model, job) == 4


def test_damaged_cache_entries_are_computed_again(cli, model, fit):
    assert cli(*fit).status == 0
    header = (model / "model.json").read_bytes()  # It has the checksums of the rest.
    for number, path in enumerate(sorted(model.with_name("cache").glob("*/*/*"))):
        content = path.read_bytes()
        path.write_bytes([b"", content[:-1], content[:-1] + bytes([content[-1] ^ 1])][number % 3])
    assert cli(*fit).status == 0 and (model / "model.json").read_bytes() == header
