"""What an earlier version saved still opens, and answers as it did.

Each `format_N/` was written once, by `python tests/test_formats.py FOLDER`, and must never be written again.
A new format gets a new folder. The backbone is a tiny random network, and the pictures are drawn.
Later formats changed only the recognizer, so their folders have no comparator. From `format_3/` on, they
share the backbone and the photos of `format_2/`.
"""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from abc_cct import Comparator, Recognizer
from abc_cct.comparison.translate import CCTConfig
from abc_cct.fast.config import FastConfig
from abc_cct.recognizer.learning import judge
from abc_cct.runtime.checkpoints import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:the classifier has collapsed")
STORED = Path(__file__).with_name("format_1")
EXACT = {"device": "cpu", "precision": "float32"}


def answers(folder):
    photos = folder / "photos"
    model = Recognizer.load(folder / "recognizer", **EXACT)
    return {
        "probabilities": model.predict_proba(photos).tolist(),
        "scores": Comparator.load(folder / "comparator", **EXACT).compare(photos, photos).tolist(),
    }


def test_format_1_answers_as_it_did():
    expected = json.loads((STORED / "answers.json").read_text())
    for name, values in answers(STORED).items():
        assert np.ptp(values) > 0.1
        np.testing.assert_allclose(values, expected[name], atol=0.01)


def test_format_2_answers_as_it_did_and_opens_whole():
    folder = STORED.with_name("format_2")
    model = Recognizer.load(folder / "recognizer", **EXACT)
    expected = json.loads((folder / "answers.json").read_text())["probabilities"]
    assert np.ptp(expected) > 0.1
    np.testing.assert_allclose(np.log(model.predict_proba(folder / "photos")), np.log(expected), atol=0.2)
    assert model.decision_.pool and model.decision_.gist > 0 and len(model.record_.photos) == 6


def test_format_3_answers_as_it_did_and_goes_on_learning():
    model = Recognizer.load(STORED.with_name("format_3") / "recognizer", **EXACT)
    expected = json.loads((STORED.with_name("format_3") / "answers.json").read_text())["probabilities"]
    photos = STORED.with_name("format_2") / "photos"
    np.testing.assert_allclose(np.log(model.predict_proba(photos)), np.log(expected), atol=0.2)
    assert len(model.review(6)) == 6 and len(model.find(photos, threshold=0)) == 3
    assert model.update(photos).predict(photos / "2.png").tolist() == ["thé"]  # It was answered so.


def test_format_3_keeps_an_answer_that_overruled_the_model():
    photo = STORED.with_name("format_2") / "photos/2.png"
    folders = [STORED.with_name("format_3") / name for name in ("recognizer", "overruled")]
    assert [Recognizer.load(each, **EXACT).predict(photo)[0] for each in folders] == ["thé", "007"]


def known_scores(model, memory=None):
    """The score for `known` of each remembered photo. A third of them are strangers."""
    memory = memory or model._learned.memory
    return judge(model._learned.predictor, memory, memory.data.pool).score.tolist()


def test_format_4_keeps_its_suspicions():
    folder = STORED.with_name("format_4")
    model = Recognizer.load(folder / "recognizer", **EXACT)
    expected = json.loads((folder / "answers.json").read_text())
    np.testing.assert_allclose(known_scores(model), expected["scores"], atol=0.01)
    predictor = model._learned.predictor
    for kind in (predictor.whole, predictor.patches):
        assert kind.discriminant.suspicions.any()
        kind.discriminant.suspicions.zero_()
    assert np.max(np.subtract(known_scores(model), expected["scores"])) > 0.03


def test_a_model_without_a_memory_keeps_its_suspicions_through_add_and_remove():
    model = Recognizer.load(STORED.with_name("format_4") / "recognizer", **EXACT)
    before, memory = known_scores(model), model._learned.memory
    model._learned = replace(model._learned, memory=None)
    model.add([Image.new("RGB", (32, 32), "red")], ["red"]).remove("red")
    np.testing.assert_allclose(known_scores(model, memory), before, atol=0.01)


def test_a_product_that_gains_a_picture_without_a_memory_loses_its_suspicions():
    model = Recognizer.load(STORED.with_name("format_4") / "recognizer", **EXACT)
    model._learned = replace(model._learned, memory=None)
    predictor = model.add([Image.new("RGB", (32, 32), "red")], ["007"])._learned.predictor
    for kind in (predictor.whole.discriminant, predictor.patches.discriminant):
        assert kind.suspicions.any(dim=1).tolist() == (kind.owners == 1).tolist()


def test_format_1_answers_the_same_after_it_is_saved_again(tmp_path):
    model = Recognizer.load(STORED / "recognizer", **EXACT)
    model.save(tmp_path / "model")
    again = Recognizer.load(tmp_path / "model", **EXACT)
    assert (again.predict_proba(STORED / "photos") == model.predict_proba(STORED / "photos")).all()
    assert again.decision_ is None


def test_format_1_opens_whole(tmp_path):
    model = Recognizer.load(STORED / "recognizer")
    assert model.classes_.tolist() == ["007", "thé"] and len(model.record_.photos) == 6
    model.report(tmp_path / "report.html")
    assert model.add(STORED / "photos/2.png").classes_.tolist() == ["007", "2", "thé"]
    assert Comparator.load(STORED / "comparator").losses_.shape == (20, 2)


def test_a_format_1_checkpoint_goes_on_as_it_began(tmp_path):
    """It is step 10 of this fit by release 2365793, which trained the whole network and ended as below."""
    checkpoint = shutil.copy(STORED / "checkpoint.safetensors", tmp_path)
    photos = sorted((STORED / "photos").iterdir())
    model = Recognizer(recipe="paper", backbone=STORED / "backbone", size=16, steps=20, batch_size=2, **EXACT)
    model.fit(photos[:2], ["a", "b"], pool=photos[2:], checkpoint=checkpoint, resume=True)
    np.testing.assert_allclose(model.predict_proba(photos)[:, 0], [0.6882, 0.0094, 0.147], atol=0.01)


def resume_translation(checkpoint):
    photos = sorted((STORED / "photos").iterdir())
    pool = [Image.open(each).rotate(angle) for each in photos for angle in (0, 90)]
    config = CCTConfig(head=(8,), steps=10, batch_size=4, learning_rate=0.01)
    model = Comparator(config=config, backbone=STORED / "backbone", size=16, **EXACT)
    return model.fit(photos, ["a", "a", "b"], pool=pool, checkpoint=checkpoint, resume=True)


def test_a_format_1_translation_goes_on_as_it_began(tmp_path):
    """It is step 8 of this fit by release 2365793, whose last losses were as below."""
    model = resume_translation(shutil.copy(STORED / "translation.safetensors", tmp_path))
    np.testing.assert_allclose(model.losses_[-1], [1.2529, 2.8762], atol=0.01)


def test_what_a_migration_adds_to_a_job_outlasts_the_next_save(tmp_path):
    resume_translation(path := shutil.copy(STORED / "translation.safetensors", tmp_path))
    assert Checkpoint(Path(path), resume=True).saved_job()["defaults"]["blocks"] == 2


@pytest.mark.parametrize("name", ["format_5", "format_6", "format_7"])
def test_later_formats_keep_their_answers_and_lessons(name):
    folder, photos = STORED.with_name(name), STORED.with_name("format_2") / "photos"
    model = Recognizer.load(folder / "recognizer", **EXACT)
    expected = json.loads((folder / "answers.json").read_text())
    np.testing.assert_allclose(known_scores(model), expected["scores"], atol=0.01)
    assert [each.known for each in model.recognize([photos / "0.png", photos / "1.png"])] == [False, True]

    model.add([Image.new("RGB", (32, 32), "red")], ["removed"])
    assert model.predict([photos / "1.png", photos / "2.png"]).tolist() == ["thé", "removed"]
    assert model._learned.memory.lessons.counts.sum() == expected["let go"] > 5


def test_format_6_keeps_its_settings():
    assert Recognizer.load(STORED.with_name("format_6") / "recognizer").config == FastConfig(patch_gain=2.0)


def test_format_7_keeps_its_keypoints_and_its_compass():
    learned = Recognizer.load(STORED.with_name("format_7") / "recognizer")._learned
    prints, matches = learned.predictor.prints, learned.memory.matches
    assert all(len(each) > 20 and each.equal(matches.keypoints[key]) for key, each in prints.pictures.items())
    assert matches.table(learned.memory.data.pool.pictures, prints, 2).max() > 12
    assert learned.predictor.compass.shape[1] == 4 and learned.memory.turns


def test_an_earlier_format_gains_keypoints_from_its_small_pictures():
    model = Recognizer.load(STORED.with_name("format_6") / "recognizer", **EXACT)
    assert model._learned.predictor.prints is None
    model.add([Image.new("RGB", (32, 32), "red")], ["red"])
    assert model._learned.predictor.prints.sizes.max() > 20


def write(folder):
    from abc_cct.data.turntable import draw_turntable

    job, decide = draw_turntable(3, views=8, shop=True), {"pool": True, "bursts": False, "strangers": False}
    decide |= {"keypoints": True, "turns": True}
    model = Recognizer(backbone=STORED.with_name("format_2") / "backbone", size=16, decide=decide, **EXACT)
    model.set_params(config=FastConfig(patch_gain=2.0)).fit(
        job.catalog.pictures, ["007", "thé", "removed"], pool=job.pool.pictures
    )
    photos = sorted((STORED.with_name("format_2") / "photos").iterdir())
    learned = model.update(answers=dict(zip(photos, [None, "thé", "removed"], strict=True)))._learned
    memory = learned.memory.packed(learned.predictor, learned.record.taught(), most=9)
    model._learned = replace(learned, memory=memory)
    model._learned = replace(model.remove("removed")._learned, record=None, baseline=None)
    model.save(folder / "recognizer")
    expected = {"scores": known_scores(model), "let go": float(memory.lessons.counts.sum())}
    (folder / "answers.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
