"""Keypoints, turns and names, through every way of making, changing and keeping a recognizer."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from abc_cct import Recognizer
from abc_cct.data.clips import write_clip
from abc_cct.data.collections import Labeled, read_labeled, read_unlabeled
from abc_cct.data.images import Picture
from abc_cct.data.turntable import draw_desk, draw_turntable
from abc_cct.fast.config import FastConfig
from abc_cct.fast.keypoints import Prints
from abc_cct.fast.views import read_views
from abc_cct.learners.training_set import stills
from abc_cct.nets.embedding import Embedder
from abc_cct.nets.weights import find_reader
from abc_cct.recognizer.export import onnx_session
from abc_cct.runtime.errors import InputError


@pytest.fixture(scope="module")
def desk():
    return draw_desk(7)


@pytest.fixture
def blind(tiny_vit):
    """Its backbone is random and never counts as sure, so whatever it gets right is the keypoints' doing."""
    config = FastConfig(sure_lead=1000, print_alone=100)
    return lambda **decide: Recognizer(
        backbone=tiny_vit, size=28, config=config, decide={"turns": False, **decide}
    )


def without_memory(model):
    model._learned = replace(model._learned, memory=None)
    return model


def test_keypoints_name_what_the_backbone_cannot_and_are_saved(desk, blind, tmp_path):
    (model := blind().fit(desk.catalog)).save(tmp_path)
    loaded = Recognizer.load(tmp_path).predict_proba(desk.test.pictures)
    assert (loaded == model.predict_proba(desk.test.pictures)).all()
    assert model.score(desk.test) > 0.9 and blind(keypoints=False).fit(desk.catalog).score(desk.test) < 0.5


def test_keypoints_teach_the_pool_in_a_fit_and_in_an_update(desk, blind, tmp_path):
    truth = {each.digest: label for each, label in zip(desk.pool.pictures, desk.pool.labels, strict=True)}
    fitted = blind(pool=True).fit(desk.catalog, pool=desk.pool.pictures)
    blind(pool=True).fit(desk.catalog, pool=desk.pool.pictures[:7]).save(tmp_path)
    with patch.object(Prints, "look", autospec=True, side_effect=Prints.look) as look:
        updated = Recognizer.load(tmp_path).update(desk.pool.pictures[7:])
    assert fitted.record_.taught() == updated.record_.taught() == truth
    assert look.call_count == 7


def test_print_that_products_share_does_not_teach(desk, tiny_vit):
    twins = [Picture.of(each.decode().point(lambda level: 0.9 * level)) for each in desk.catalog.pictures]
    flavors = desk.catalog + Labeled(twins, [f"{label} light" for label in desk.catalog.labels])
    embedder, decide = Embedder(str(tiny_vit), 28), {"pool": True, "turns": False}
    distinct, shared = (
        read_views(x, desk.pool.pictures, embedder, decide=decide) for x in (desk.catalog, flavors)
    )
    assert distinct.hints.amax(dim=1).min() > 1 and shared.hints is None and shared.prints.is_shared


def test_a_model_can_be_saved_after_an_update_was_interrupted(desk, blind, tmp_path):
    model = blind(pool=True).fit(desk.catalog, pool=desk.pool.pictures[:7])
    with patch("abc_cct.recognizer.learning.fit_fast", side_effect=MemoryError), pytest.raises(MemoryError):
        model.update(desk.pool.pictures[7:])
    model.save(tmp_path)
    assert len(Recognizer.load(tmp_path)._learned.memory.matches.inliers) == 7


def test_a_photo_with_a_products_print_is_not_set_aside(desk, blind):
    pool = [*desk.pool.pictures, Image.new("RGB", (64, 64), "pink")]
    with (
        patch("abc_cct.fast.views.related", return_value=torch.zeros(15, dtype=torch.bool)),
        pytest.warns(UserWarning, match="set aside"),
    ):
        record = blind().fit(desk.catalog, pool=pool).record_
    assert (len(record.photos), len(record.unrelated)) == (14, 1)


@pytest.mark.parametrize("prepare", [lambda model: model, without_memory], ids=["memory", "no memory"])
def test_keypoints_follow_add_and_remove(desk, blind, prepare):
    model = prepare(blind().fit(desk.catalog.take(range(2, 7)))).add(desk.catalog.take([0, 1]))
    left = desk.test.only({*desk.catalog.labels} - {"card-3"})
    assert model.remove("card-3").score(left) > 0.9
    assert desk.catalog.pictures[3].digest not in model._learned.predictor.prints.digests


def test_a_sure_photo_gets_no_second_look():
    job = draw_turntable(3, views=4)
    model = Recognizer(size=112).fit(job.catalog)
    with patch("abc_cct.fast.predictor.keypoints_of", side_effect=AssertionError):
        assert model.predict(job.catalog.pictures).tolist() == job.catalog.labels


def test_a_pool_without_print_turns_keypoints_off(tiny_vit):
    blurs = np.random.default_rng(0).integers(0, 256, (15, 3, 3, 3), np.uint8)
    pictures = [Image.fromarray(each).resize((64, 64)) for each in blurs]
    model = Recognizer(backbone=tiny_vit, size=28).fit(pictures[:3], [*"abc"], pool=pictures[3:])
    assert model.decision_.pool and not model.decision_.keypoints and model._learned.predictor.prints is None


@pytest.mark.parametrize("prepare", [lambda model: model, without_memory], ids=["memory", "no memory"])
def test_explain_draws_the_matches(desk, blind, prepare):
    figure = prepare(blind().fit(desk.catalog)).explain(desk.test.pictures[0])
    drawn = next(axes for axes in figure.axes if axes.lines)
    assert drawn.get_title() == f"card-0: {len(drawn.lines)} keypoints" and len(drawn.lines) > 12


def test_an_export_turns_photos_as_the_model_does_and_names_what_it_lacks(tmp_path, capsys):
    job = draw_turntable(4, views=12)
    model = Recognizer(size=56).fit(job.catalog, pool=job.pool.pictures)
    model.export(file := tmp_path / "model.onnx")
    assert capsys.readouterr().err.count("Left out of the export: the second look at keypoints") == 1

    lying = np.stack([np.rot90(each.decode(), row) for row, each in enumerate(job.test.pictures)])
    probabilities, _ = onnx_session(file.read_bytes()).run(None, {"pictures": lying})
    for changes, is_same in [({"prints": None}, True), ({"compass": None}, False)]:
        model._learned = replace(model._learned, predictor=replace(model._learned.predictor, **changes))
        assert np.allclose(probabilities, model.predict_proba(list(lying)), atol=0.02) == is_same


@pytest.mark.parametrize(
    ("header", "cells", "title"),
    [
        ("path,label,description", "a.png,4711,Green tea", "Green tea"),
        ("Handle,Title,Image Src", "4711,Green tea,a.png", "Green tea"),
        ("path,label,name,description", "a.png,4711,a.png,Green tea", "Green tea"),
        ("path,name,description", "a.png,Green tea,Buy two and save", ""),
        ("path,label", "a.png,4711", ""),
        ("path,name,description", "a.png,A100,Green tea", "Green tea"),
        ("path,label,Product Title", "a.png,4711,Cre\u0300me", "Crème"),
        ("path,label,title,description", "a.png,lime,#N/A,n/a", ""),
        ("path,label,description", "a.png,lime,front view\nb.png,lemon,front view", ""),
        ("Handle,Title,Image Src", "4711,Green tea,\n4711,,a.png", "Green tea"),
    ],
)
def test_a_table_gives_titles_only_with_its_labels(tmp_path, header, cells, title):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    (table := tmp_path / "catalog.csv").write_text(f"{header}\n{cells}\n", "utf-8")
    assert read_labeled(table).pictures[0].title == title and read_unlabeled(table)[0].title == ""


def test_thorough_reads_titles_and_predicts_without_the_text_model(tmp_path):
    rows = []
    for code, color in enumerate(["red", "green", "blue", "yellow", "purple", "black"]):
        ImageDraw.Draw(image := Image.new("RGB", (64, 64), "white")).ellipse((8, 8, 56, 56), color)
        image.save(tmp_path / f"{code}.png")
        rows.append(f"{code}.png,sku-{code},a {color} circle\n")
    for name, some in [("first", rows[:5]), ("later", rows[5:])]:
        (tmp_path / f"{name}.csv").write_text("path,label,description\n" + "".join(some))
    fitted = Recognizer(recipe="thorough", size=56, decide={"turns": False}).fit(tmp_path / "first.csv")
    fitted.save(tmp_path / "model")
    assert fitted.decision_.names > 0.8

    with patch("abc_cct.fast.names.embed_texts", side_effect=AssertionError):
        model, photo = Recognizer.load(tmp_path / "model"), tmp_path / "5.png"
        assert (model.predict_proba(photo) == fitted.predict_proba(photo)).all()
        assert "a photo of a red circle." not in model.remove("sku-0")._learned.memory.captions
    for each in (model, without_memory(fitted)):
        names = each.add(tmp_path / "later.csv")._learned.predictor.others["names"].discriminant.means
        assert each.predict(photo) == ["sku-5"]
        torch.testing.assert_close(names[-1, 0], model._learned.memory.captions["a photo of a black circle."])

    before = fitted._learned.predictor.others["names"].discriminant.means
    fitted.add([Image.new("RGB", (64, 64), "red")], ["sku-0"])
    torch.testing.assert_close(fitted._learned.predictor.others["names"].discriminant.means, before)

    (tmp_path / "later.csv").write_text("path,label,title\n5.png,sku-5,a dark disk\n")
    assert model.add(tmp_path / "later.csv")._learned.memory.wording[-1] == "a photo of a dark disk."
    (tmp_path / "later.csv").write_bytes(b"path,label,title\n5.png,sku-5,Cr\xe8me\n")
    with pytest.raises(InputError, match=r"title of 'sku-5'.*UTF-8"):
        model.add(tmp_path / "later.csv")


def test_thorough_without_a_pool_is_surer_of_a_photo_without_clutter():
    job = draw_turntable(3, views=2)
    model = Recognizer(recipe="thorough", size=56, decide={"turns": False}).fit(job.catalog)
    (photo,), predictor = model._embedder.stream(job.test.pictures[:1]), model._learned.predictor
    plain = replace(predictor, config=FastConfig(meaning_gain=0))
    for clutter, gain in [(0, 2), (1, 1)]:
        found, usual = (each.first_look(photo._replace(clutter=clutter)) for each in (predictor, plain))
        torch.testing.assert_close(found.scores, gain * usual.scores)


def test_a_clips_frames_have_its_title(tmp_path):
    write_clip(tmp_path / "a.mp4", [each.decode() for each in draw_turntable(1, views=4).pool.pictures])
    (table := tmp_path / "catalog.csv").write_text("path,label,title\na.mp4,4711,Green tea\n")
    assert {each.title for each in stills(read_labeled(table).pictures)} == {"Green tea"}


def test_backbone_and_reader_see_the_same_pixels_of_a_large_jpeg(tiny_vit, tmp_path):
    draw_desk(2).test.pictures[0].decode().resize((1000, 1000)).save(file := tmp_path / "a.jpg")
    alone, photo = Embedder(str(tiny_vit), 28), Picture.of(file)
    alone.summarize([photo])  # The cache now has its features from a smaller decoding.
    both = alone.with_reader(find_reader())
    from_file, from_pixels = both.summarize([photo, Picture.of(photo.decode(both.decoded_size))])[0].summaries
    torch.testing.assert_close(from_file, from_pixels)


def test_a_pool_that_lies_every_way_does_not_switch_turning_off():
    job = draw_turntable(8, views=4)
    lying = [np.rot90(each.decode(), row) for row, each in enumerate(job.pool.pictures)]
    assert Recognizer(size=56).fit(job.catalog, pool=lying).decision_.turns


def test_no_keypoints_are_kept_against_a_users_wish(desk, blind):
    model = blind(pool=True, keypoints=False).fit(desk.catalog, pool=desk.pool.pictures)._learned
    assert not (model.predictor.prints or model.baseline.prints or model.memory.matches.keypoints)
    memory = blind(pool=True).fit(desk.catalog, pool=desk.pool.pictures).remove("card-3")._learned.memory
    assert {key for key, each in memory.matches.keypoints.items() if not len(each)} == memory.resting != set()


@pytest.mark.parametrize(("names", "is_suggested"), [(["apple", "lemon"], True), (["A-1", "A-2"], False)])
def test_fit_suggests_thorough_for_names_in_words(cli, desk, tiny_vit, tmp_path, names, is_suggested):
    (catalog := tmp_path / "catalog").mkdir()
    for name, picture in zip(names, desk.catalog.pictures, strict=False):
        picture.decode().save(catalog / f"{name}.png")
    result = cli("fit", catalog, "-o", tmp_path / "model", "--backbone", tiny_vit, "--size", "28")
    assert result.status == 0 and ("--recipe thorough" in result.out) == is_suggested


def test_fast_refuses_a_weight_for_names(desk):
    with pytest.raises(InputError, match="choose thorough"):
        Recognizer(decide={"names": 1}).fit(desk.catalog)
