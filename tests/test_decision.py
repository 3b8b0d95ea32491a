"""What the fast recipe decides for a job, and how a user overrules it."""

import numpy as np
import pytest
from PIL import Image

from abc_cct import Recognizer
from abc_cct.data.turntable import draw_turntable
from abc_cct.runtime.errors import InputError


def test_fit_prints_the_decision_and_the_report_shows_it(cli, job, tmp_path):
    choices = ["--decide", "gist=0.9", "--decide", "Whiten = no"]
    result = cli("fit", job / "catalog.csv", job / "pool.csv", "-o", tmp_path / "model", *choices)
    assert "(gist): 0.90, as you chose it." in result.out and "(whiten): no, as you chose it." in result.out
    assert "(pool): yes, as it seems to show" in result.out
    chosen, usual = (Recognizer.load(folder / "model") for folder in (tmp_path, job))
    assert chosen.decision_.gist == 0.9 > usual.decision_.gist
    assert not np.allclose(chosen.predict_proba(job / "test.csv"), usual.predict_proba(job / "test.csv"))
    chosen.report(tmp_path / "report.html")
    assert "(gist): 0.90, as you chose it." in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("choice", "fault"),
    [
        ("gist", "NAME=VALUE"),
        ("gist=2", "from 0 to 1"),
        ("gist=nan", "from 0 to 1"),
        ("shape=1", "one of pool"),
    ],
)
def test_a_wrong_choice_is_refused_by_name(cli, job, tmp_path, choice, fault):
    result = cli("fit", job / "catalog.csv", "-o", tmp_path / "model", "--decide", choice)
    assert result.status == 2 and fault in result.err


def test_only_the_fast_recipe_decides(job):
    with pytest.raises(InputError, match="paper recipe has no use for decide"):
        Recognizer(recipe="paper", decide={"gist": 0}).fit(job / "catalog.csv")


def test_a_model_without_a_pool_answers_the_same_once_saved(tmp_path):
    shop = draw_turntable(3, views=4, shop=True)
    model = Recognizer().fit(shop.catalog.pictures, shop.catalog.labels)
    model.save(tmp_path / "model")
    assert model.decision_.patches is None and model.score(shop.test.pictures, shop.test.labels) == 1
    assert Recognizer.load(tmp_path / "model").recognize(shop.test.pictures) == model.recognize(
        shop.test.pictures
    )


def test_a_model_of_one_product_turns_other_things_away():
    one, rng = draw_turntable(1, views=6), np.random.default_rng(0)
    others = [
        Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)).resize((224, 224)) for n in (4, 9, 30, 99)
    ]
    model = Recognizer().fit(one.catalog.pictures, ["tea"], pool=one.pool.pictures + others[:2])
    assert model.shares_ == {"tea": 5 / 7, None: 2 / 7}
    assert [each.known for each in model.recognize(one.test.pictures + others[2:])] == [True] * 3 + [
        False
    ] * 2


def test_each_box_of_a_manifest_gets_its_own_answer(job, tmp_path):
    fronts = [each.decode() for each in draw_turntable(3).catalog.pictures]
    Image.fromarray(np.hstack(fronts)).save(tmp_path / "shelf.png")
    rows = [f"shelf.png,{224 * place},0,{224 * place + 224},224" for place in (2, 0, 1)]
    (tmp_path / "boxes.csv").write_text("\n".join(["path,x0,y0,x1,y1", *rows]))
    model = Recognizer.load(job / "model")
    assert model.predict(tmp_path / "boxes.csv").tolist() == model.classes_[[2, 0, 1]].tolist()
