"""The recipes that train a network, through the command line."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from abc_cct import InputError, Recognizer
from abc_cct.nets.weights import find_weights

PAPER = [
    "--recipe",
    "paper",
    "--backbone",
    "test_resnet",
    "--no-pretrained",
    "--size",
    "32",
    "--batch-size",
    "4",
]


def tensors(model):
    return [
        path.read_bytes() for role in ("network", "predictor", "record") for path in model.glob(f"{role}.*")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["paper", "frozen", "finetune"])
def test_a_killed_run_resumes_to_the_same_model(cli, job, tiny_vit, tmp_path, kill_after_saves, recipe):
    options = {
        "paper": PAPER,
        "frozen": [*PAPER, "--config", "frozen"],
        "finetune": ["--recipe", "finetune", "--backbone", tiny_vit, "--size", "28", "--batch-size", "4"],
    }[recipe]
    fit = ["fit", job / "catalog.csv", job / "pool.csv", *options, "--steps", "120", "--device", "cpu", "-o"]
    kill_after_saves(30, *fit, model := tmp_path / "model")  # Past the warm-up, into the curriculum.
    assert not (model / "model.json").exists()

    assert "--resume" in cli(*fit, model).err
    assert "differs in steps" in cli(*fit, model, "--resume", "--steps", "99").err
    resumed = cli(*fit, model, "--resume")
    assert resumed.status == 0 and "starts at the beginning" not in resumed.err
    assert cli(*fit, tmp_path / "whole").status == 0
    assert tensors(model) == tensors(tmp_path / "whole") != [] and not list(model.glob("checkpoint.*"))


def test_a_diverged_run_keeps_the_old_model_and_its_checkpoint(cli, job, tmp_path):
    model = shutil.copytree(job / "model", tmp_path / "model")
    before = tensors(model)
    options = [*PAPER, "--learning-rate", "1e9", "--checkpoint-every", "0"]
    result = cli("fit", job / "catalog.csv", job / "pool.csv", "-o", model, *options)
    assert result.status == 2 and "not finite" in result.err and "last good checkpoint" in result.err
    assert tensors(model) == before and (model / "checkpoint.safetensors").exists()


@pytest.mark.filterwarnings("ignore:training ended before")
@pytest.mark.parametrize("recipe", ["paper", "finetune"])
def test_a_trained_model_needs_nothing_but_its_folder(job, tiny_vit, tmp_path, recipe):
    backbone = shutil.copytree(tiny_vit, tmp_path / "backbone")
    before = torch.get_rng_state()
    model = Recognizer(recipe=recipe, backbone=backbone, size=28, steps=5, batch_size=2, seed=np.int64(3))
    model.fit(job / "catalog.csv", pool=job / "pool").save(tmp_path / "model")
    assert torch.get_rng_state().equal(before)
    shutil.rmtree(backbone)

    loaded = Recognizer.load(tmp_path / "model")
    np.testing.assert_allclose(
        *(each.predict_proba(job / "catalog.csv") for each in (model, loaded)), atol=1e-6
    )
    assert (loaded.recipe, loaded.steps, loaded.seed) == (recipe, 5, 3) and len(loaded.record_.photos) == 69
    assert b"pytest" not in (tmp_path / "model/model.json").read_bytes()
    with pytest.raises(InputError, match="holds its own trained backbone"):
        Recognizer.load(tmp_path / "model", backbone=tiny_vit)


def test_the_published_configuration_trains_all_of_a_pretrained_resnet50(job, tmp_path):
    model = Recognizer(recipe="paper", config="published", size=64, steps=3, batch_size=6)
    model.fit(job / "catalog.csv").save(tmp_path)
    assert Recognizer.load(tmp_path).config == "published"
    ours = load_file(next(tmp_path.glob("network.*")))["conv1.weight"]
    published = find_weights("resnet50.a1_in1k").tensors()["conv1.weight"]
    assert 0 < (ours - published).norm() < 0.1 * published.norm()
