"""Two real processes on the CPU."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import joint_run
import pytest
import torch

from abc_cct import Recognizer
from abc_cct.learners.batches import Supervised
from abc_cct.toys import toy_trainer, weights_of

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
def launched(job, tiny_vit, tmp_path_factory):
    """The folder of one launch that does everything, since starting the processes is most of the cost."""
    folder, photos = tmp_path_factory.mktemp("joint"), [job / "catalog.csv", job / "pool.csv"]
    tiny = ["--backbone", tiny_vit, "--size", 28]
    training = {
        "published": [
            "fit",
            *photos,
            "--recipe=paper",
            "--backbone=test_resnet",
            "--no-pretrained",
            "--size=28",
        ],
        "frozen": ["fit", *photos, "--recipe=paper", *tiny],
        "finetune": ["fit", *photos, "--recipe=finetune", *tiny],
        "translate": ["translate", job / "test.csv", job / "pool.csv", "--discriminator", *tiny],
    }
    commands = {name: ["rank", *photos, "--distance", name, *tiny] for name in ("global", "local")}
    for name, command in training.items():
        commands[name] = [
            *command,
            "--steps=8",
            "--batch-size=4",
            "--checkpoint-every=0",
            "-o",
            folder / name,
        ]
    (folder / "commands.json").write_text(
        json.dumps({name: [*map(str, each)] for name, each in commands.items()})
    )
    with patch.dict(os.environ, ABC_CCT_CACHE=str(folder / "cache")):
        launch(joint_run.__file__, folder)
    return folder


def said(folder, command):
    return "".join((folder / f"{command}.{rank}.txt").read_text() for rank in range(2))


@pytest.fixture(scope="module")
def runs(launched):
    """The results of one process alone, and of each of two."""
    return joint_run.runs(), torch.load(launched / "0.pt"), torch.load(launched / "1.pt")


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


def files(model):
    return sorted(path.name.partition(".")[0] for path in model.glob("[!.]*"))


@pytest.mark.parametrize("recipe", ["published", "frozen", "finetune"])
def test_a_fit_runs_under_a_launcher_and_saves_once(job, launched, recipe):
    assert said(launched, recipe).count("Saved") == 1
    memory = ["memory"] * (recipe == "finetune")
    assert files(launched / recipe) == [*memory, "model", "network", "predictor", "record"]
    assert Recognizer.load(launched / recipe).predict_proba(job / "catalog.csv").shape == (3, 3)


def test_translate_runs_under_a_launcher_and_saves_once(launched):
    assert said(launched, "translate").count("Saved") == 1
    assert files(launched / "translate") == ["classifier", "model", "start"]


@pytest.mark.parametrize("distance", ["global", "local"])
def test_two_processes_rank_as_one_and_print_once(cli, launched, tmp_path, monkeypatch, distance):
    monkeypatch.setenv("ABC_CCT_CACHE", str(tmp_path))
    alone = cli(*json.loads((launched / "commands.json").read_text())[distance]).out
    assert said(launched, distance) == alone and alone.count("\n") == 1 + 69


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
