"""Answers and photos last through every edit of a model."""

import csv
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from abc_cct import InputError, InputWarning, Recognizer
from abc_cct.data.clips import write_clip
from abc_cct.data.images import Picture
from abc_cct.data.turntable import draw_turntable, write_turntable
from abc_cct.fast.config import FastConfig

NEW = "product-04"


@pytest.fixture(scope="module")
def drawn():
    return draw_turntable(4, views=12)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    write_turntable(draw_turntable(3, views=12), root := tmp_path_factory.mktemp("losses"))
    Recognizer(size=112).fit(root / "catalog.csv", pool=root / "pool").save(root / "model")
    return root


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "shop")


@pytest.fixture
def model(root):
    return Recognizer.load(root / "model")


def named(model, photos):
    return [each.label if each.known else None for each in model.recognize(photos)]


def dimmed(pictures):
    """Other files with nearly the same pixels, which the model cannot know by their digests."""
    return [each.decode().point(lambda value: value * 0.98) for each in pictures]


def noise(count):
    rng = np.random.default_rng(0)
    return [Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)) for side in range(8, 8 + count)]


@pytest.mark.parametrize("has_memory", [True, False])
def test_none_of_these_says_nothing_of_a_later_product(model, drawn, has_memory):
    theirs = drawn.pool.only({NEW}).pictures
    fronts, old = [theirs[0], theirs[-1]], drawn.pool.pictures[0]
    model.update(theirs * has_memory or None, answers=dict.fromkeys([*fronts, old]))
    assert named(model, dimmed(fronts)) == [None] * 2
    if not has_memory:
        model._learned = replace(model._learned, memory=None)
    model.add(drawn.catalog.only({NEW}))
    assert named(model, [*fronts, *dimmed(fronts), old]) == [NEW] * 4 + [None]


def test_none_of_these_can_be_said_again_of_the_later_product(model, drawn):
    photo = drawn.pool.only({NEW}).pictures[0]
    model.update(answers={photo: None}).add(drawn.catalog.only({NEW}))
    assert model.update(answers={photo: None}).changes_.answers == 1
    assert named(model, [photo, *dimmed([photo])]) == [None] * 2


def test_a_table_that_is_given_again_does_not_rule_out_a_later_product(model, root, drawn):
    theirs = drawn.pool.only({NEW}).pictures
    for place in (0, -1):
        theirs[place].decode().save(root / f"{place}.png")
    (table := root / "answers.csv").write_text("path,label\n0.png,none of these\n-1.png,none of these")
    model.update(theirs, table).add(drawn.catalog.only({NEW}))
    with pytest.warns(InputWarning, match="old answer"):
        assert model.update(answers=table).changes_.answers == 0
    assert named(model, [root / "0.png", root / "-1.png"]) == [NEW] * 2


def test_a_photo_of_a_removed_product_can_be_answered_and_spoils_no_cache(model, monkeypatch, tmp_path):
    (question,) = model.review(1)
    other = next(each for each in model.classes_ if each != question.guess)
    monkeypatch.setenv("ABC_CCT_CACHE", str(tmp_path / "cache"))
    model = pickle.loads(pickle.dumps(model.remove(question.guess))).update(answers={question: other})
    assert named(model, question.path) == [other]
    cached = model._embedder.summarize([Picture.of(question.path)])[0].summaries
    pool = model._learned.memory.data.pool
    (row,) = (row for row, each in enumerate(pool.pictures) if each.name == question.path)
    assert (cached - pool.summaries[row]).abs().max() < 0.05


def test_predictions_do_not_bring_back_a_removed_product(cli, root):
    Recognizer(size=112).fit(sorted(root.glob("catalog/*")), ["tea", "jam", "oil"]).save(root / "model")
    cli("predict", root / "model", root / "pool/0000.jpg", "-o", table := root / "out.csv")
    cli("remove", root / "model", next(csv.DictReader(table.read_text().splitlines()))["label"])
    result = cli("update", root / "model", "--answers", table)
    assert result.status == 2 and "earlier guess" in result.err


def test_a_fit_does_not_replace_answers_that_outlived_the_memory(cli, model, root):
    model.update(answers={root / "pool/0000.jpg": None}).save(root / "model")
    next(root.glob("model/memory.*")).unlink()
    assert "holds answers" in cli("fit", root / "catalog.csv", "-o", root / "model").err


def test_replacing_a_wrong_picture_keeps_the_answers_but_remove_keeps_no_picture(model, root, drawn):
    photo = drawn.test.only({"product-01"}).pictures[2]
    theirs = [each.name for each in model.record_.photos if each.label == "product-02"]
    jpegs = [x.jpeg for x in model._learned.memory.data.pool.pictures if x.source.name in theirs]
    model.update(answers={photo: "product-02"}).remove("product-02").save(root / "model")
    stored = b"".join(file.read_bytes() for file in (root / "model").iterdir())
    assert len(jpegs) > 5 and not any(each in stored for each in [*jpegs, *map(str.encode, theirs)])

    again = Recognizer.load(root / "model").add(drawn.test.only({"product-02"}).take([0]))
    assert named(again, [photo, *dimmed([photo])]) == ["product-02"] * 2
    assert again.shares_["product-02"] > 0.25
    assert all(each.photo.jpeg for each in again.review(20))
    assert again.update(root / "pool").changes_.photos > 5  # Their pictures come back.


def test_an_answer_is_for_the_photo_that_has_the_name_now(model, root, drawn):
    old = shutil.copy(path := root / "pool/0000.jpg", root / "old.jpg")
    (before,) = named(model, old)
    drawn.test.only({"product-03"}).pictures[0].decode().save(path)
    assert named(model.update(answers={path: "product-02"}), [path, old]) == ["product-02", before]

    drawn.test.only({"product-03"}).pictures[1].decode().save(path)
    with pytest.raises(InputError, match="holds another photo"):  # As when a table is given again.
        model.update(answers={path: "product-02"})


def test_a_question_is_for_the_photo_that_was_asked_about(model, root, drawn):
    (question,) = model.review(1, table := root / "questions.csv")
    old, other = (
        shutil.copy(question.path, root / "old.jpg"),
        next(x for x in model.classes_ if x != question.guess),
    )
    drawn.test.pictures[0].decode().save(question.path)
    table.write_text(table.read_text("utf-8-sig").replace(",,", f",{other},"))
    assert named(model.update(answers=table), old) == [other] and model.changes_.photos == 0


def test_a_clip_takes_one_answer_even_once_it_is_gone(model, root, drawn):
    frames = [each.decode() for each in drawn.test.only({"product-01"}).pictures[:3]]
    write_clip(clip := root / "clip.mp4", frames)
    assert model.update(answers={clip: "product-03"}).changes_.answers == 1
    assert named(model, clip) == ["product-03"]
    moved = clip.rename(root / "moved.mp4")
    assert named(model.update(answers={clip: "product-02"}), [moved, frames[0]]) == ["product-02"] * 2


def test_only_changed_or_confirmed_predictions_are_answers(cli, root, drawn):
    (root / "later").mkdir()
    for number, image in enumerate([*noise(3), drawn.test.pictures[0].decode()]):
        image.save(root / f"later/{number}.png")
    cli("predict", root / "model", root / "later", "-o", table := root / "out.csv")
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["known"] for row in rows] == ["false"] * 3 + ["true"]
    rows[0]["label"], rows[0]["label_2"], rows[0]["label_3"] = rows[0]["label_2"], "", ""
    rows[1]["known"] = "TRUE"
    with table.open("w", newline="") as file:
        (writer := csv.DictWriter(file, [*rows[0]])).writeheader()
        writer.writerows(rows)
    result = cli("update", root / "model", "--answers", table)
    assert "3 answers learned" in result.out and "later/2.png" in result.err
    answers = Recognizer.load(root / "model")._learned.memory.answers
    assert sorted(answers.values()) == sorted(rows[place]["label"] for place in (0, 1, 3))


def test_good_photos_are_learned_among_many_unrelated_ones_and_stay_so():
    shop = draw_turntable(5, views=4, shop=True)
    with pytest.warns(InputWarning, match="set aside"):
        model = Recognizer(size=112).fit(shop.catalog).update(shop.pool.pictures + noise(45))
    assert (model.changes_.photos, model.changes_.unrelated) == (15, 45)
    assert sum(each.label is not None for each in model.record_.photos) >= 12
    assert len(model.remove("product-01").record_.photos) == 12


BACKBONE_ALONE = {"keypoints": False}  # They would hide the harm that the next two tests look for.


def test_a_burst_costs_no_more_than_one_of_its_shots(job):
    photos, rng = sorted((job / "pool").iterdir())[::3], np.random.default_rng(0)
    view = np.asarray(Image.open(job / "test/0003.jpg"))
    burst = [(view + rng.normal(0, 2, view.shape)).clip(0, 255).astype(np.uint8) for _ in range(40)]
    one, thinned, whole = (
        Recognizer(decide=decide | BACKBONE_ALONE).fit(job / "catalog.csv", pool=photos + burst[:count])
        for count, decide in [(1, {}), (40, {}), (40, {"bursts": False})]
    )
    scores = [each.score(job / "test.csv") for each in (one, thinned, whole)]
    assert scores[1] >= scores[0] - 0.03 and scores[2] < scores[0] - 0.1
    assert len(thinned.record_.photos) == 63 and len(thinned.record_.taught()) < 30


@pytest.mark.parametrize("kind", ["large", "streamed", "without lessons"])
def test_an_edit_keeps_what_the_photos_outside_the_memory_taught(job, drawn, kind, tmp_path):
    streamed = {"sample_photos": 40, "least_stage": 9} if kind == "streamed" else {}
    config = FastConfig(memory_photos=3, memory_each=1, **streamed)
    model = Recognizer(config=config, decide=BACKBONE_ALONE).fit(job / "catalog.csv", pool=job / "pool")
    test = job / "test.csv"
    learned, before = model._learned, model.score(test)
    forgetful = replace(learned, memory=replace(learned.memory, lessons=None))
    model._learned = forgetful if kind == "without lessons" else learned  # As formats 3 and 4 have it.
    model.save(tmp_path)

    photos, newcomer = drawn.pool.pictures[:2], drawn.catalog.only({NEW})
    edited = Recognizer.load(tmp_path).update(photos[:1]).update(photos[1:])
    assert edited.score(test) >= before - 0.03 and len(edited.record_.photos) == 69 + 2
    model._learned = forgetful
    assert model.update(photos).score(test) < before - 0.1
    assert edited.add(newcomer).score(test) > model.add(newcomer).score(test) + 0.1
