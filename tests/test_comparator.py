"""CCT-Net as users meet it: `translate`, the commands that use a comparator, and the class."""

import csv
import io
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

from abc_cct import Comparator, InputError, InputWarning
from abc_cct.cli import main
from abc_cct.comparison.adversarial import AdversarialNetworks
from abc_cct.comparison.domains import Domain, Domains
from abc_cct.comparison.pairs import ByLabel
from abc_cct.comparison.translate import CONFIGS, CCTConfig
from abc_cct.data.collections import read_labeled
from abc_cct.data.turntable import draw_turntable
from abc_cct.runtime.randomness import RandomStream

pytestmark = pytest.mark.filterwarnings("ignore:.*has collapsed")


def table(result):
    assert result.status == 0, result.err
    return list(csv.DictReader(io.StringIO(result.out)))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Three drawn products that the `job` does not have, in class folders."""
    folder, pool = tmp_path_factory.mktemp("source"), draw_turntable(6, views=12).pool.take(range(33, 66))
    for picture, label in zip(pool.pictures, pool.labels, strict=True):
        (folder / label).mkdir(exist_ok=True)
        picture.decode().save(folder / label / picture.name)
    return folder


@pytest.fixture(scope="module")
def saved(job, source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparator")
    arguments = ["translate", source, job / "pool", "--labeled", job / "catalog.csv", "-o", folder]
    assert main([*map(str, arguments), "--size", "56", "--steps", "15", "--batch-size", "8"]) == 0
    return folder


@pytest.fixture
def fit(job, source, tiny_vit):
    def run(pool=job / "test", labeled=None, **settings):
        config = CCTConfig(**{"head": (16,), "steps": 5, "batch_size": 4, "learning_rate": 0.01} | settings)
        return Comparator(config=config, backbone=tiny_vit, size=28).fit(source, pool=pool, labeled=labeled)

    return run


def test_compare_scores_every_pair_the_same_in_both_orders(cli, job, saved):
    there, back = (
        table(cli("compare", saved, job / a, job / b)) for a, b in [("catalog", "test"), ("test", "catalog")]
    )
    scores = {(row["a"], row["b"]): float(row["score"]) for row in there}
    assert list(there[0]) == ["a", "b", "score"] and len(scores) == 3 * 36
    assert scores == pytest.approx({(row["b"], row["a"]): float(row["score"]) for row in back}, abs=2e-3)
    same = np.equal.outer(np.arange(3), np.arange(36) // 12).flatten()
    values = np.array([*scores.values()])
    assert values[same].mean() > values[~same].mean() + 0.2


def test_classify_and_group_keep_a_row_for_a_damaged_photo(cli, job, saved, tmp_path):
    photos = shutil.copytree(job / "test", tmp_path / "photos")
    (photos / "0000.jpg").write_text("<html>")
    truth = read_labeled(job / "test.csv").labels

    damaged, *rows = table(result := cli("classify", saved, job / "catalog.csv", photos))
    assert "0000.jpg" in damaged["error"] and not damaged["label"] and "0000.jpg" in result.err
    assert np.mean([row["label"] == label for row, label in zip(rows, truth[1:], strict=True)]) > 0.6

    damaged, *rows = table(cli("group", saved, photos, "--count", 3))
    assert damaged["group"] == "" and {row["group"] for row in rows} == {"0", "1", "2"}

    damaged, *rows = table(cli("compare", saved, photos, job / "catalog/0000.jpg"))
    assert damaged["score"] == "" and all(row["score"] for row in rows)


def test_a_comparator_ranks_a_pool_from_the_front_to_the_back(cli, job, saved):
    rows = table(cli("rank", job / "catalog.csv", job / "pool", "--comparator", saved))
    steps = [int(row["path"][-8:-4]) % 23 + 1 for row in rows]
    from_front = [min(step, 24 - step) for step in steps]
    assert len({row["path"] for row in rows}) == 69 and np.mean(from_front[:12]) < 3


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("translate test.csv pool -o model", "model exists and is not a comparator"),
        ("fit catalog.csv -o {saved}", "is not a recognizer"),
        ("compare model test test", "not an abc-cct comparator"),
        ("predict {saved} test", "not an abc-cct recognizer"),
        ("translate catalog.csv pool -o new", "two pictures of at least one"),
        ("translate test.csv catalog -o new --size 28", "4 distinct pictures"),
        ("translate test.csv pool -o new --backbone resnet18.a1_in1k", "needs a DINOv2 or a ViT"),
        ("translate test.csv pool -o new --learning-rate 0", "learning rate"),
        ("compare {saved} test model", "no pictures in model"),
        ("compare {saved} test test -o test.csv", "not written by this command"),
        ("group {saved} catalog --count 3", "below the 3 pictures"),
    ],
)
def test_a_mistake_is_named(cli, job, saved, monkeypatch, arguments, named):
    monkeypatch.chdir(job)
    result = cli(*(word.format(saved=saved) for word in arguments.split()))
    assert result.status == 2 and named in result.err and not (job / "new").exists()


def test_a_killed_run_resumes_to_the_same_comparator(cli, job, source, tiny_vit, tmp_path, kill_after_saves):
    options = ["--backbone", tiny_vit, "--size", 28, "--steps", 12, "--batch-size", 4, "--device", "cpu"]
    command = ["translate", source, job / "test", *options, "--discriminator", "-o"]
    kill_after_saves(9, *command, killed := tmp_path / "killed")  # The discriminator has begun.
    assert not (killed / "model.json").exists() and "--resume" in cli(*command, killed).err
    assert "differs in cross_heads" in cli(*command, killed, "--resume", "--cross-attention").err
    assert cli(*command, killed, "--resume").status == cli(*command, tmp_path / "whole").status == 0
    assert (killed / "model.json").read_text() == (
        tmp_path / "whole/model.json"
    ).read_text()  # With checksums.
    assert not list(killed.glob("checkpoint.*"))


@pytest.mark.parametrize(
    "variant",
    [
        {"false_pairs": False},
        {"discriminator_steps": 0},
        {"cross_heads": 0},
        {"score_at_input": True},
        {"softness": 0.3},
        {"absolute": False},
        {"shared_attention": True},
        {"mates": "self"},
        {"mates": "random"},
        {"blocks": None},
        {"from_cosine": False},
        {"source_only": True},
        {"ask_both": True},
        {"warmup_rate": 0.001},
    ],
    ids=str,
)
def test_each_variant_changes_the_scores_and_survives_saving(fit, job, tmp_path, variant):
    state, pictures = torch.get_rng_state(), [job / "catalog"] * 2
    (model := fit(**variant)).save(tmp_path)
    scores = Comparator.load(tmp_path).compare(*pictures)
    assert torch.get_rng_state().equal(state) and (scores != fit().compare(*pictures)).any()
    np.testing.assert_allclose(scores, model.compare(*pictures), atol=1e-6)


def test_the_network_alone_learns_from_pictures(job, source):
    config = CCTConfig(size=56, head=(256,), batch_size=16, learning_rate=2e-4, from_cosine=False)
    same, right = np.equal.outer(np.arange(0, 69, 5) // 23, np.arange(2, 69, 5) // 23), []
    unseen = sorted((job / "pool").iterdir())
    for steps in (1, 150):
        model = Comparator(config=config, steps=steps, discriminator=False)
        model.fit(source, pool=job / "catalog", labeled=job / "test.csv")
        right.append(roc_auc_score(same.flatten(), model.compare(unseen[::5], unseen[2::5]).flatten()))
    assert right[1] > max(0.8, right[0])


def test_votes_change_class_scores_and_survive_saving(fit, job, tmp_path):
    (model := fit(votes=True)).save(tmp_path)
    voted, loaded, plain = (
        [match.score for match in each.classify(job / "pool", job / "test.csv")]
        for each in (model, Comparator.load(tmp_path), fit())
    )
    assert loaded == pytest.approx(voted) and plain != pytest.approx(voted)


def test_names_order_and_copies_of_the_pool_make_no_difference(fit, job):
    photos, pictures = sorted((job / "test").iterdir()), [job / "catalog"] * 2
    assert (fit(photos).compare(*pictures) == fit(photos[::-1] + photos[:3]).compare(*pictures)).all()


def test_a_collapse_is_told_after_fitting_and_after_loading(fit, tmp_path):
    with pytest.warns(InputWarning, match="collapsed: .* constant"):
        fit(learning_rate=1e-9).save(tmp_path)
    with pytest.warns(InputWarning, match="collapsed"):
        assert "constant" in Comparator.load(tmp_path).collapse_


def test_it_follows_scikit_learn(fit, job, source, tiny_vit):
    model = clone(fit()).set_params(discriminator=False, steps=np.int64(3))
    with pytest.raises(ValueError, match="not fitted"):
        model.compare(job / "test", job / "test")
    assert model.fit(source, pool=job / "test").losses_[:, 1].tolist() == [0] * 3
    assert model.compare([], job / "catalog").shape == (0, 3) and model.classify([], source) == []
    with pytest.raises(InputError, match="config must be one of default, paper"):
        Comparator(config="large").fit(source, pool=job / "test")


def test_the_experiment_runs_at_smoke_scale(cli, tmp_path):
    result = cli("reproduce", "comparing", "-o", tmp_path)
    assert result.status == 0 and "| with a discriminator |" in result.out and "not run" not in result.out


@pytest.mark.slow
def test_the_paper_configuration_takes_a_step_with_the_real_weights():
    config = replace(CONFIGS["paper"], batch_size=2)
    trunk = config.trunk("auto", "float32")
    described, _ = trunk.describe(draw_turntable(2, views=3).pool.pictures, keep=False)
    domain = Domain(trunk.inputs(described), ByLabel(torch.tensor([0, 0, 1, 1])))
    networks = AdversarialNetworks(
        vit := trunk.vit(), Domains(domain, domain, domain, None), config, trunk.embedder.compute
    )
    losses = [networks.discriminator_step(RandomStream([0]))]
    losses += [networks.classifier_step(RandomStream([step]), networks.discriminator) for step in range(2)]
    assert torch.stack(losses).isfinite().all()
    for network in (networks.classifier, networks.discriminator):
        branches = network.difference.branches
        assert (branches.cross_heads, len(branches.left.blocks), network.head[-1].in_features) == (2, 12, 256)
        for branch in (branches.left, branches.right):  # The gradient reached the first layer of each.
            assert 0 < (branch.stem.to_patches.weight.cpu() - vit.to_patches.weight).abs().max() < 1e-3


def test_a_fault_of_the_gpu_while_loading_is_not_called_damage(saved, monkeypatch):
    monkeypatch.setattr("torch.nn.Module.to", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory.")))
    with pytest.raises(torch.OutOfMemoryError):
        Comparator.load(saved)
