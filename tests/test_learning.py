"""`update`, `review`, and `add` and `remove` from memory."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from abc_cct import InputError, InputWarning, Recognizer
from abc_cct.data.collections import read_labeled
from abc_cct.data.turntable import draw_turntable
from abc_cct.fast.config import FastConfig
from abc_cct.fast.memory import cluttered

NAMES = ["00123", "3-4", '=thé, "<b>"']


@pytest.fixture(scope="module")
def photos(job):
    return sorted((job / "pool").iterdir())


@pytest.fixture(scope="module")
def catalog(job):
    return read_labeled(job / "catalog.csv")


@pytest.fixture(scope="module")
def original(catalog, photos, tmp_path_factory):
    root = tmp_path_factory.mktemp("original")
    (root / "pool").mkdir()
    for photo in photos[::2]:
        shutil.copy(photo, root / "pool")
    Recognizer().fit(catalog.pictures, NAMES, pool=root / "pool").save(root / "model")
    return root


@pytest.fixture
def root(original, tmp_path):
    """A model with awkward names beside its pool, moved together."""
    return shutil.copytree(original, tmp_path / "shop")


def rows(table):
    return list(csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines()))


def fill(table, *labels):
    lines = rows(table)
    with table.open("w", encoding="cp1252", newline="") as file:  # As a European Excel saves it.
        writer = csv.DictWriter(file, [*lines[0]], delimiter=";")
        writer.writeheader()
        writer.writerows(row | {"label": label} for row, label in zip(lines, labels, strict=False))
    return [table.parent / row["path"] for row in lines]


def probabilities(model, job):
    return model.predict_proba(sorted((job / "test").iterdir())[::6])


def test_updates_give_the_model_of_one_fit_and_a_photo_counts_once(job, catalog, photos):
    model = Recognizer().fit(catalog, pool=photos[:20])
    for start in (10, 40):
        model.update(photos[start : start + 30])
    once = Recognizer().fit(catalog, pool=photos[:70])
    np.testing.assert_allclose(probabilities(model, job), probabilities(once, job), atol=1e-4)
    assert model.changes_.photos == len(photos[40:70]) and model.update(photos[:70]).changes_.photos == 0


def test_unrelated_photos_are_not_reported_as_learned_and_do_not_keep_out_later_ones():
    ours, theirs = (draw_turntable(6, views=12, shop=True, seed=seed) for seed in (0, 1))
    with pytest.warns(InputWarning, match="does not seem to show"):
        model = Recognizer().fit(ours.catalog).update(theirs.pool.pictures)
    assert (model.changes_.photos, model.changes_.unrelated) == (0, 66) and not model.record_.photos
    learned = {each.digest: each.label for each in model.update(ours.pool.pictures).record_.photos}
    assert model.changes_.photos == 66 and model.score(ours.test) > 0.9
    assert (
        np.mean([learned[x.digest] == y for x, y in zip(ours.pool.pictures, ours.pool.labels, strict=True)])
        > 0.9
    )


def test_a_product_is_learned_from_the_old_pool_without_its_files(job, catalog, root, tmp_path, monkeypatch):
    Recognizer().fit(catalog.pictures[:2], NAMES[:2], pool=root / "pool").save(tmp_path / "two")
    shutil.rmtree(root / "pool")
    monkeypatch.setenv("ABC_CCT_CACHE", str(tmp_path / "cache"))
    grown = Recognizer.load(tmp_path / "two").add(catalog.pictures[2:], NAMES[2:])
    fresh = Recognizer.load(root / "model")
    np.testing.assert_allclose(probabilities(grown, job), probabilities(fresh, job), atol=1e-4)
    assert grown.shares_[NAMES[2]] > 0.2


def test_a_removed_products_photos_rest_until_a_product_claims_them(catalog, root):
    model = Recognizer.load(root / "model")
    before = model.record_.photos
    theirs = {photo.digest for photo in before if photo.label == "3-4"}
    assert theirs and not theirs & {photo.digest for photo in model.remove("3-4").record_.photos}
    assert theirs <= {photo.digest for photo in model.add(catalog.pictures[1:2], ["jam"]).record_.photos}


def test_the_memory_keeps_its_bound_its_answers_and_every_product(catalog, photos, tmp_path):
    small = Recognizer(config=FastConfig(memory_photos=12, memory_each=4))
    model, sizes = small.fit(catalog, pool=photos[:13]).update(answers={photos[0]: None}), []
    for pool in (photos[:14], photos):
        model.update(pool).save(tmp_path / "model")
        sizes += [file.stat().st_size for file in tmp_path.glob("model/memory.*")]
    kept = Recognizer.load(tmp_path / "model")
    assert kept.config == small.config
    assert len(left := kept.review(12)) == 12 and len({question.guess for question in left}) == 3
    assert sizes[1] < 1.05 * sizes[0] and not kept.recognize(photos[0])[0].known
    assert kept.update(photos).changes_.photos == 0


def test_answers_survive_a_spreadsheet_outweigh_beliefs_and_can_be_changed(cli, job, root):
    model, table = root / "model", root / "questions.csv"
    before = probabilities(Recognizer.load(model), job)
    assert cli("review", model, "-n", 5, "-o", table).status == 0
    assert table.read_bytes().startswith(b"\xef\xbb\xbfpath,guess,label,id\r\n")
    asked = fill(table, "123", "04-Mar", "'" + NAMES[2], "None of these", "")
    assert "unlearned answers" in cli("review", model, "-o", table).err

    result = cli("update", model, "--answers", table)
    assert "0 new photos and 4 answers learned" in result.out and result.out.count("\n") == 1
    found = Recognizer.load(model).recognize(asked[:4])
    assert [each.label for each in found[:3]] == NAMES and [each.known for each in found] == [1, 1, 1, 0]
    assert cli("review", model, "-n", 20, "-o", table).status == 0
    assert not {*asked[:4]} & {root / row["path"] for row in rows(table)}

    changed = Recognizer.load(model).update(answers={asked[0]: "3-4"})
    assert changed.predict(asked[0]).tolist() == ["3-4"] and changed.changes_.overturned >= 1
    assert (probabilities(changed.update(answers=dict.fromkeys(asked[:4], "?")), job) == before).all()


def test_an_answer_spreads_to_the_next_views_and_lasts_through_a_new_fit(job, catalog, photos):
    drawn, model = draw_turntable(3), Recognizer().fit(catalog, pool=photos[::2])
    photo, twin = drawn.test.pictures[3], drawn.test.pictures[3].decode().point(lambda value: value * 0.98)
    assert model.predict([photo, twin]).tolist() == ["product-01"] * 2
    assert model.update(answers={photo: "product-02"}).predict([photo, twin]).tolist() == ["product-02"] * 2
    assert model.update(photos).predict([photo]).tolist() == ["product-02"]


def test_a_model_of_the_catalog_alone_takes_an_answer(catalog, photos):
    model = Recognizer().fit(catalog).update(answers={photos[0]: "product-03", photos[30]: None})
    first, second = model.recognize([photos[0], photos[30]])
    assert (first.label, first.known, second.known) == ("product-03", True, False)
    assert "product-03" in model.changes_.affected and model.score(catalog) == 1


def test_answers_make_a_product_that_goes_with_them(job, catalog, photos):
    model, test = Recognizer().fit(catalog.take([0, 1]), pool=photos[::2]), read_labeled(job / "test.csv")
    missing = test.only({"product-03"}).pictures
    truth = Recognizer.load(job / "model")
    questions = [each for each in model.review(6) if truth.predict(each.path) == "product-03"]
    assert model.update(answers=dict.fromkeys(questions, "new: product-03")).changes_.new == ["product-03"]
    assert (model.predict(missing) == "product-03").mean() > 0.5
    assert len(model.update(answers=dict.fromkeys(questions)).classes_) == 2
    assert str(model.changes_).endswith("; gone: 'product-03'")


@pytest.mark.parametrize(
    ("lines", "named"),
    [
        ("{photo},00124", "did you mean '00123'"),
        ("{photo},00123\n{photo},3-4", "two answers"),
        ("gone.jpg,00123", "line 2: gone.jpg is neither"),
        ("answers.csv,00123", "not a picture"),
        ("{cover},3-4", "catalog picture of '00123'"),
    ],
)
def test_a_bad_answer_changes_nothing(cli, catalog, job, root, lines, named):
    photo, header = f"pool/{min((root / 'pool').iterdir()).name}", (root / "model/model.json").read_bytes()
    text = "path,label\n" + lines.format(photo=photo, cover=catalog.pictures[0].name)
    (root / "answers.csv").write_text(text)
    result = cli("update", root / "model", job / "pool", "--answers", root / "answers.csv")
    assert result.status == 2 and named in result.err and (root / "model/model.json").read_bytes() == header


def test_answers_that_are_given_as_the_pool_are_refused(cli, root):
    cli("review", root / "model", "-o", table := root / "questions.csv")
    fill(table, "00123")
    assert (result := cli("update", root / "model", table)).status == 2 and "--answers" in result.err


def test_a_deleted_photo_is_found_however_its_accents_are_stored(root, photos):
    model = Recognizer.load(root / "model").update(photo := Path(shutil.copy(photos[1], root / "thé.png")))
    photo.unlink()
    (root / "answers.csv").write_text("path,label\nthe\u0301.png,None of these.", encoding="utf-8")
    assert not model.update(answers=root / "answers.csv").recognize(photos[1])[0].known


def test_a_path_that_fits_a_remembered_photo_and_another_file_is_refused(root, photos):
    (elsewhere := root / "downloads" / "pool").mkdir(parents=True)
    shutil.copy(photos[1], elsewhere / photos[0].name)
    (table := root / "downloads" / "answers.csv").write_text(f"path,label\npool/{photos[0].name},00123")
    with pytest.raises(InputError, match="could be"):
        Recognizer.load(root / "model").update(answers=table)


def test_questions_that_were_passed_are_kept_until_they_are_learned(root):
    model = Recognizer.load(root / "model")
    model.review(1, table := root / "questions.csv")
    fill(table, "?")
    with pytest.raises(InputError, match="unlearned answers"):
        model.review(1, table)
    assert model.update(answers=table).review(1, table) and rows(table)[0]["label"] == ""


def test_labeled_boxes_are_answers_and_a_photo_of_boxes_takes_no_whole_answer(root, photos):
    model, table = Recognizer.load(root / "model"), root / "boxes.csv"
    lines = ["00123,0,0,60,60", "_other,20,20,90,90", "_ignore,0,0,9,9"]
    table.write_text("\n".join(["path,label,xmin,ymin,xmax,ymax", *(f"{photos[1]},{x}" for x in lines)]))
    changes = model.update(answers=table).changes_
    assert (changes.photos, changes.answers, changes.new) == (2, 2, [])
    with pytest.raises(InputError, match="needs x0,y0,x1,y1"):
        model.update(answers={photos[1]: "00123"})


def test_a_reused_file_name_keeps_both_photos_apart(root, photos):
    model, path = Recognizer.load(root / "model"), min((root / "pool").iterdir())
    shutil.copy(photos[1], path)
    with pytest.warns(InputWarning, match="only 36"):
        names = [question.path for question in model.update(path).review(99)]
    assert len({*names}) == len(names) and sum(name.startswith(str(path)) for name in names) == 2


def test_two_updates_at_once_lose_neither(root, photos):
    command = [Path(sys.executable).with_name("abc-cct"), "update", root / "model"]
    runs = [subprocess.Popen([*command, photo]) for photo in photos[1:4:2]]
    assert [run.wait() for run in runs] == [0, 0]
    assert len(Recognizer.load(root / "model").record_.photos) == len(photos[::2]) + 2


def test_a_model_without_a_memory_says_what_it_cannot_do(cli, root):
    old = shutil.copytree(Path(__file__).with_name("format_1"), root / "old") / "recognizer"
    for arguments in (["update", old, root / "pool"], ["review", old]):
        assert (result := cli(*arguments)).status == 2 and "needs the model's memory" in result.err
    with pytest.raises(InputError, match="a pool, answers or both"):
        Recognizer.load(root / "model").update()


def test_answers_outlive_the_memory(root, catalog):
    photo = min((root / "pool").iterdir())
    model = Recognizer.load(root / "model")
    other = next(name for name in NAMES if name != model.predict(photo))
    model.update(answers={photo: other}).save(root / "model")
    next(root.glob("model/memory.*")).unlink()
    edited = Recognizer.load(root / "model").add(draw_turntable(4, views=1).catalog.take([3]))
    assert edited.predict(photo) == other and edited.remove("product-04").predict(photo) == other


@pytest.mark.parametrize("label", ["00123", "?"])
def test_answers_that_are_all_old_get_a_warning(cli, root, label):
    cli("review", root / "model", "-o", table := root / "questions.csv")
    fill(table, label)
    first, again = (cli("update", root / "model", "--answers", table) for _ in range(2))
    assert first.err == "" and "has all these answers already" in again.err


def test_a_saved_model_need_not_score_its_photos_patches_again(tmp_path):
    shop = draw_turntable(3, views=4, shop=True)
    fitted = Recognizer(size=56, decide={"patches": 0.5}).fit(shop.catalog, pool=shop.pool.pictures)
    fitted.save(tmp_path)
    model = Recognizer.load(tmp_path)._learned
    kind, photos = model.predictor.patches, cluttered(model.memory.data.pool)
    expected = kind.read(model.memory.patches(photos))
    with patch.object(type(kind), "read", side_effect=AssertionError):
        torch.testing.assert_close(model.memory.read_patches(kind, photos), expected)
