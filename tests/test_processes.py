"""Two real processes on the CPU."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import joint_run
import pytest
import torch

from abc_cct import Recognizer
from abc_cct.learners.supervised import Supervised
from abc_cct.learners.toy import toy_trainer, weights_of

pytestmark = pytest.mark.slow
ABC_CCT = Path(sys.executable).with_name("abc-cct")
TORCHRUN = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def launch(*arguments, launcher=TORCHRUN):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", *map(str, [*launcher, *arguments])]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The results of one process alone, and of each of two."""
    launch(joint_run.__file__, folder := tmp_path_factory.mktemp("joint"))
    return joint_run.runs(), torch.load(folder / "0.pt"), torch.load(folder / "1.pt")


@pytest.mark.parametrize("name", ["abc", "pi", "vat"])
def test_two_processes_make_the_update_of_one(runs, name):
    alone, first, second = (run[name]["weights"] for run in runs)
    update = alone - weights_of(toy_trainer(Supervised(), 1))
    assert first.equal(second) and (first - alone).norm() < 1e-3 * update.norm()


@pytest.mark.parametrize("name", ["cct taught", "cct target"])
def test_two_processes_translate_as_one(runs, name):
    alone, first, second = (run[name] for run in runs)
    assert first["logits"].equal(second["logits"]) and alone["logits"].std() > 0.01
    torch.testing.assert_close(first, alone, atol=1e-3, rtol=1e-3)


def test_all_feed_the_same_pictures_at_the_same_steps(runs):
    alone, first, second = ([run["abc"][key] for key in ("order", "history")] for run in runs)
    assert alone == first == second
    stages = [stage for _, stage, *_ in alone[1] if stage]
    assert len({stages.count(stage) for stage in stages}) > 1  # The plateau decided, and not the clock.


def test_they_stay_in_step_although_batch_norm_differs(runs):
    _, first, second = (run["abc with batch norm"] for run in runs)
    assert not first["weights"].equal(second["weights"])
    assert (first["order"], first["history"]) == (second["order"], second["history"])


@pytest.mark.parametrize(("recipe", "pretrained"), [("paper", False), ("paper", True), ("finetune", True)])
def test_the_command_runs_under_a_launcher_and_saves_once(job, tiny_vit, tmp_path, recipe, pretrained):
    network = [tiny_vit] if pretrained else ["test_resnet", "--no-pretrained"]
    said = launch(
        *["--no-python", ABC_CCT, "fit", job / "catalog.csv", job / "pool.csv"],
        *["-o", tmp_path, "--recipe", recipe, "--backbone", *network, "--size", 28],
        *["--steps", 8, "--batch-size", 4, "--checkpoint-every", 0],
    )
    assert said.count("Saved") == 1
    assert sorted(path.name.partition(".")[0] for path in tmp_path.glob("[!.]*")) == [
        "model",
        "network",
        "predictor",
        "record",
    ]
    assert Recognizer.load(tmp_path).predict_proba(job / "catalog.csv").shape == (3, 3)


def test_translate_runs_under_a_launcher_and_saves_once(job, tiny_vit, tmp_path):
    command = [ABC_CCT, "translate", job / "test.csv", job / "pool.csv", "--discriminator"]
    options = ["--backbone", tiny_vit, "--size", 28, "--steps", 4, "--batch-size", 4, "--checkpoint-every", 0]
    assert launch("--no-python", *command, "-o", tmp_path, *options).count("Saved") == 1
    assert sorted(path.name.partition(".")[0] for path in tmp_path.glob("[!.]*")) == [
        "classifier",
        "model",
        "start",
    ]


@pytest.mark.parametrize("distance", ["global", "local"])
def test_two_processes_rank_as_one_and_print_once(cli, job, tiny_vit, tmp_path, monkeypatch, distance):
    rank = ["rank", job / "catalog.csv", job / "pool.csv", "--distance", distance, "--backbone", tiny_vit]
    monkeypatch.setenv("ABC_CCT_CACHE", str(tmp_path / "alone"))
    alone = cli(*rank).out
    monkeypatch.setenv("ABC_CCT_CACHE", str(tmp_path / "together"))
    assert launch("--no-python", ABC_CCT, *rank) == alone and alone.count("\n") == 1 + 69


def test_accelerate_launches_a_fit_that_saves_once(job, tiny_vit, tmp_path, monkeypatch):
    monkeypatch.setenv("ABC_CCT_CACHE", str(tmp_path / "cache"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
        f"--main_process_port={port}",
    ]
    fit = ["fit", job / "catalog.csv", job / "pool.csv", "--backbone", tiny_vit, "-o", tmp_path / "model"]
    assert launch("--no_python", ABC_CCT, *fit, launcher=launcher).count("Saved") == 1
    alone = Recognizer(backbone=tiny_vit).fit(job / "catalog.csv", pool=job / "pool.csv")
    assert Recognizer.load(tmp_path / "model").record_ == alone.record_
