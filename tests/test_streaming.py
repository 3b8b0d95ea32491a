"""A pool that is too large to hold, with the bounds lowered so that a few drawn photos are one."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from abc_cct import InputError, InputWarning, Recognizer
from abc_cct.data.turntable import draw_turntable
from abc_cct.fast.config import FastConfig

LOW = FastConfig(sample_photos=9, least_stage=6)


def test_every_photo_is_learned_from_once_and_the_model_survives_saving(job, tmp_path):
    model = Recognizer(config=LOW).fit(job / "catalog.csv", pool=job / "pool.csv")
    assert len(model.record_.photos) == len({photo.digest for photo in model.record_.photos}) == 69
    model.save(tmp_path / "model")
    loaded = Recognizer.load(tmp_path / "model")
    np.testing.assert_allclose(
        *(each.predict_proba(job / "catalog.csv") for each in (model, loaded)), atol=1e-6
    )
    assert loaded.score(job / "test.csv") > 0.85


def test_order_and_copies_change_nothing_and_damaged_files_are_named(job, tiny_vit, tmp_path):
    def fit(pool):
        return Recognizer(config=LOW, backbone=tiny_vit, size=28, decide={"pool": True}).fit(
            job / "catalog.csv", pool=pool
        )

    photos = sorted(shutil.copytree(job / "pool", tmp_path / "pool").iterdir())
    damaged = [tmp_path / f"cut{number}.jpg" for number in range(2)]
    for path, content in zip(damaged, (b"\xff\xd8 cut", b"\xff\xd8 short"), strict=True):
        path.write_bytes(content)
    with pytest.warns(InputWarning, match="cut"):
        plain, messy = fit([*photos, *damaged]), fit([*damaged, job / "catalog", *photos[::-1], job / "pool"])
    assert len(plain.record_.photos) == len(messy.record_.photos) == 69
    assert sorted(plain.record_.skipped) == ["cut0.jpg", "cut1.jpg"]
    np.testing.assert_array_equal(*(each.predict_proba(job / "catalog.csv") for each in (plain, messy)))


def test_a_thin_sample_leaves_no_memory_but_products_can_be_added(job, tiny_vit):
    model = Recognizer(config=LOW, backbone=tiny_vit, size=28, decide={"pool": True}).fit(
        job / "catalog.csv", pool=job / "pool"
    )
    with pytest.raises(InputError, match="memory"):
        model.update(job / "test")
    assert "new" in model.add([job / "test/0000.jpg"], ["new"]).classes_


def test_an_update_does_not_take_the_streamed_photos_for_new(job, tiny_vit):
    model = Recognizer(
        config=replace(LOW, memory_each=3), backbone=tiny_vit, size=28, decide={"pool": True}
    ).fit(job / "catalog.csv", pool=job / "pool")
    assert model.update(job / "pool").changes_.photos == 0


@pytest.mark.filterwarnings("ignore:the catalog has only one product")
def test_one_product_is_streamed_too(job, tiny_vit):
    model = Recognizer(config=LOW, backbone=tiny_vit, size=28, decide={"pool": True})
    assert len(model.fit([job / "catalog/0000.jpg"], pool=job / "pool").record_.photos) == 69
    assert model.recognize([job / "catalog/0000.jpg"])[0].known


def test_patches_help_to_label_the_cluttered_photos_of_the_stream():
    shop = draw_turntable(6, views=12, shop=True)
    truth = {each.digest: label for each, label in zip(shop.pool.pictures, shop.pool.labels, strict=True)}

    def right(patches):
        model = Recognizer(config=LOW, decide={"pool": True, "patches": patches})
        photos = model.fit(shop.catalog, pool=shop.pool.pictures).record_.photos[9:]
        return np.mean([photo.label == truth[photo.digest] for photo in photos])

    assert right(0.75) == 1 > right(0)
