import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from abc_cct import InputError, InputWarning, Recognizer
from abc_cct.data.turntable import draw_turntable
from abc_cct.nets.weights import find_weights


@pytest.fixture(scope="module")
def shop():
    return draw_turntable(6, views=12, shop=True)


def test_a_shop_model_survives_saving(shop, tmp_path):
    model = Recognizer().fit(shop.catalog.pictures, shop.catalog.labels, pool=shop.pool.pictures)
    model.save(tmp_path)
    loaded = Recognizer.load(tmp_path)
    assert loaded.score(shop.test.pictures, shop.test.labels) > 0.9
    np.testing.assert_allclose(
        *(each.predict_proba(shop.test.pictures) for each in (loaded, model)), atol=1e-6
    )
    assert not loaded.recognize(Image.effect_noise((16, 16), 90).resize((224, 224)))[0].known


def test_an_unrelated_pool_gives_the_model_without_a_pool(shop):
    others = draw_turntable(6, views=12, shop=True, seed=1).pool.pictures
    with pytest.warns(InputWarning, match="does not seem to show"):
        misled = Recognizer().fit(shop.catalog.pictures, shop.catalog.labels, pool=others)
    alone = Recognizer().fit(shop.catalog.pictures, shop.catalog.labels)
    np.testing.assert_array_equal(*(each.predict_proba(shop.catalog.pictures) for each in (misled, alone)))


@pytest.mark.parametrize("products", [1, 2, 3])
@pytest.mark.parametrize("photos", [0, 1, 2, 11])
def test_tiny_jobs_know_their_own_catalog(shop, products, photos):
    pictures, labels = shop.catalog.pictures[:products], shop.catalog.labels[:products]
    model = Recognizer(size=112).fit(pictures, labels, pool=shop.pool.pictures[:photos] or None)
    assert model.predict(pictures).tolist() == labels
    assert np.isfinite(model.predict_proba(shop.test.pictures[:2])).all()


def test_blank_and_tiny_pictures():
    catalog = [Image.new("RGB", size, color) for size, color in [((1, 1), "red"), ((300, 2), "blue")]]
    model = Recognizer(size=56).fit(catalog, ["red", "blue"], pool=[Image.new("L", (9, 9))] * 8)
    assert model.predict(catalog).tolist() == ["red", "blue"]


def test_several_catalog_pictures_of_a_product():
    job = draw_turntable(3, views=12)
    one = Recognizer().fit(job.catalog.pictures, job.catalog.labels)
    many = Recognizer().fit(job.pool.pictures[:-8], job.pool.labels[:-8])
    assert many.score(job.test.pictures, job.test.labels) > one.score(job.test.pictures, job.test.labels)


def test_a_timm_backbone_in_a_folder_moves_with_its_model(job, tmp_path):
    shutil.copytree(find_weights("timm/resnet18.a1_in1k").folder, tmp_path / "old/weights")
    model = Recognizer(backbone=tmp_path / "old/weights").fit(job / "catalog.csv", pool=job / "pool")
    model.save(tmp_path / "old/model")
    (tmp_path / "old").rename(tmp_path / "new")
    assert (
        Recognizer.load(tmp_path / "new/model").score(job / "test.csv") == model.score(job / "test.csv") > 0.5
    )


def test_predict_names_an_unreadable_photo(job):
    with pytest.raises(InputError, match=r"0000\.jpg"):
        Recognizer.load(job / "model").predict([job / "test/0001.jpg", job / "0000.jpg"])


def test_fit_leaves_the_random_state_alone(job):
    before = torch.get_rng_state()
    Recognizer().fit(job / "catalog.csv", pool=job / "pool")
    assert torch.equal(torch.get_rng_state(), before)
