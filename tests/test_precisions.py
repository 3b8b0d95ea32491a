"""Each precision, wherever it can run. A processor may have to emulate one, so most networks are tiny."""

import json

import numpy as np
import pytest
import timm
import torch

from abc_cct import Recognizer, train_abc, train_cct
from abc_cct.data.turntable import draw_turntable
from abc_cct.learners.fixmatch import FixMatch
from abc_cct.runtime.devices import choose_compute, cpu_supports
from abc_cct.toys import toy_trainer, train, weights_of

ON_X86 = pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="int8 needs x86")
NATIVE = pytest.mark.skipif(not cpu_supports("avx512_bf16"), reason="this processor would emulate bfloat16")
HALVES = ["bfloat16", "float16"]
REDUCED = [*HALVES, pytest.param("int8", marks=ON_X86)]


def test_the_other_tests_run_in_float32_on_any_processor(monkeypatch):
    monkeypatch.setattr("abc_cct.runtime.devices.cpu_supports", lambda _: True)
    assert choose_compute("cpu").precision == "float32"


@pytest.mark.parametrize("precision", REDUCED)
def test_features_are_near_those_in_float32(feature_agreement, precision):
    assert 0.999 < feature_agreement("cpu", precision) < 1


@pytest.mark.parametrize("precision", REDUCED)
def test_a_model_names_photos_as_in_float32_and_answers_the_same_after_a_save(tiny_vit, tmp_path, precision):
    job, where = draw_turntable(3, views=12), {"device": "cpu", "precision": precision}
    exact, reduced = (
        Recognizer(backbone=tiny_vit, size=28, **where | each).fit(job.catalog, pool=job.pool.pictures[::11])
        for each in ({"precision": "float32"}, {})
    )
    photos = job.test.pictures
    assert np.mean(exact.predict(photos) == reduced.predict(photos)) > 0.8
    reduced.save(tmp_path / "model")
    again = Recognizer.load(tmp_path / "model", **where)
    np.testing.assert_array_equal(again.predict_proba(photos), reduced.predict_proba(photos))


@pytest.mark.parametrize("precision", HALVES)
def test_training_makes_nearly_the_update_of_float32(precision):
    options = {"device": "cpu", "labeled_batch": 4, "unlabeled_batch": 4}
    exact, reduced = (
        toy_trainer(FixMatch(0), 1, precision=each, **options) for each in ("float32", precision)
    )
    start = weights_of(exact)
    update, nearly = (weights_of(train(each)) - start for each in (exact, reduced))
    assert 0 < (nearly - update).norm() < 0.1 * update.norm()


@pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=NATIVE)])
def test_the_default_backbone_recognizes_the_drawn_products(cli, job, tmp_path, precision):
    named = ["--precision", precision]
    assert cli("fit", job / "catalog.csv", job / "pool.csv", "-o", tmp_path / "model", *named).status == 0
    result = json.loads(cli("evaluate", tmp_path / "model", job / "test.csv", "--json", *named).out)
    assert result["accuracy"] > 0.9


def resnet_and_pictures(side):
    """At 16 pixels, the last strided convolution of this ResNet gets a single column."""
    torch.manual_seed(0)
    pictures = torch.rand(12, 3, side, side)
    return timm.create_model("test_resnet", num_classes=2), (pictures[:4], [0, 1, 0, 1]), pictures[4:]


@pytest.mark.parametrize(("side", "is_narrow"), [(16, True), (32, False)])
def test_abc_trains_in_float32_only_where_bfloat16_would_give_wrong_gradients(side, is_narrow):
    options = {"device": "cpu", "order": None, "steps": 2, "labeled_batch": 4, "unlabeled_batch": 4}
    exact, reduced = (
        train_abc(*resnet_and_pictures(side), precision=each, **options).network.parameters()
        for each in ("float32", "bfloat16")
    )
    assert all(map(torch.equal, exact, reduced)) == is_narrow


@pytest.mark.filterwarnings("ignore:.*has collapsed")
@pytest.mark.parametrize(("side", "expected"), [(16, "float32"), (32, "bfloat16")])
def test_cct_trains_in_float32_only_where_bfloat16_would_give_wrong_gradients(side, expected):
    run = train_cct(*resnet_and_pictures(side), device="cpu", precision="bfloat16", steps=2, batch_size=4)
    assert run.translation.compute.precision == expected
