"""`add`, `remove` and `report` through the command line."""

import shutil

import numpy as np
import pytest

from abc_cct import InputError, InputWarning, Recognizer
from abc_cct.data.turntable import draw_turntable


@pytest.fixture
def newcomer(tmp_path):
    """A folder with one picture of a fourth product, whose name sorts first."""
    (folder := tmp_path / "new").mkdir()
    draw_turntable(4, views=1).catalog.pictures[3].decode().save(folder / "007 thé.png")
    return folder


def tensors(model):
    return {path.name for role in ("predictor", "baseline", "network") for path in model.glob(f"{role}.*")}


def test_add_needs_no_old_picture_and_remove_undoes_it(cli, job, newcomer, tmp_path, monkeypatch):
    model = shutil.copytree(job / "model", tmp_path / "model")  # Far from its pictures, with an empty cache.
    monkeypatch.setenv("ABC_CCT_CACHE", str(tmp_path / "cache"))
    assert "4 products, 1 of them new: '007 thé'." in cli("add", model, newcomer).out
    assert (
        Recognizer.load(model).predict([newcomer, job / "catalog"]).tolist()
        == Recognizer.load(model).classes_.tolist()
    )
    assert cli("report", model, "-o", tmp_path / "report.html").status == 0
    assert 'class="cover" alt="007 thé"' in (tmp_path / "report.html").read_text(encoding="utf-8")

    assert "3 products" in cli("remove", model, "007 the\N{COMBINING ACUTE ACCENT}").out
    assert tensors(model) == tensors(job / "model")  # They are named by their checksums.


def test_removing_a_product_leaves_the_answers_about_the_others(job):
    model = Recognizer.load(job / "model")
    before = model.predict(job / "test")
    after = model.remove("product-02").predict(job / "test")
    assert (after == before)[before != "product-02"].all() and "product-02" not in after
    assert model.shares_.keys() == {"product-01", "product-03", None}


def test_the_predictor_alone_is_enough(cli, job, newcomer, tmp_path):
    model = shutil.copytree(
        job / "model", tmp_path / "model", ignore=shutil.ignore_patterns("record.*", "baseline.*", "memory.*")
    )
    assert cli("add", model, newcomer).status == cli("remove", model, "product-01").status == 0
    assert cli("report", model, job / "catalog.csv", "-o", tmp_path / "report.html").status == 0
    assert "has been deleted" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore:training ended before")
@pytest.mark.parametrize("recipe", ["finetune", "paper"])
def test_a_trained_model_keeps_its_network_and_gains_the_class(cli, job, newcomer, tmp_path, recipe):
    backbone = {"paper": "resnet18.a1_in1k", "finetune": None}[recipe]
    model = Recognizer(recipe=recipe, backbone=backbone, size=56, steps=20, batch_size=3, learning_rate=0.001)
    model.fit(job / "catalog.csv", pool=job / "pool").save(tmp_path / "model")
    (network,) = tmp_path.glob("model/network.*")
    assert cli("add", tmp_path / "model", newcomer).status == 0 and network.exists()
    grown = Recognizer.load(tmp_path / "model")
    assert grown.predict(newcomer).tolist() == ["007 thé"]
    assert grown.predict(job / "catalog").tolist() == model.predict(job / "catalog").tolist()
    assert cli("report", tmp_path / "model", job / "catalog.csv", "-o", tmp_path / "report.html").status == 0
    np.testing.assert_allclose(
        *(each.predict_proba(job / "catalog") for each in (grown.remove("007 thé"), model)), atol=1e-6
    )


def test_number_labels_stay_numbers(job):
    pictures = sorted((job / "catalog").iterdir())
    model = Recognizer().fit(pictures[:2], [10, 30]).add(pictures[2:], ["2"])
    assert model.predict(pictures).tolist() == [10, 30, 2]
    assert model.remove([10, "30"]).predict(pictures).tolist() == [2, 2, 2]
    assert model.add(pictures[:1], [10]).predict(pictures[::2]).tolist() == [10, 2]


def test_a_model_of_one_product_grows_only_with_its_memory(job, tmp_path):
    pictures = sorted((job / "catalog").iterdir())
    (model := Recognizer().fit(pictures[:1], [10])).save(tmp_path)
    assert model.add(pictures[1:], [2, 30]).predict(pictures).tolist() == [10, 2, 30]
    next(tmp_path.glob("memory.*")).unlink()
    with pytest.raises(InputError, match="fit them together"):
        Recognizer.load(tmp_path).add(pictures[1:], [2, 30])


def test_a_failed_add_changes_nothing(job, newcomer):
    model = Recognizer.load(job / "model")
    (newcomer / "broken.png").write_text("")
    with pytest.raises(InputError, match="'broken' has no usable picture"):
        model.add(newcomer)
    with pytest.warns(InputWarning, match="already"):
        model.add(job / "catalog.csv")
    assert model.record_ == Recognizer.load(job / "model").record_ and len(model.classes_) == 3
