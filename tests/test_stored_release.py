"""All that a user could store with a release opens whole. These tests use only the public interface.

`release_4d38f56/` was written once, by that commit's code running `python tests/test_stored_release.py`, and
must never be written again. The backbones are tiny random networks, and the pictures are drawn.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from abc_cct import Comparator, Recognizer

pytestmark = pytest.mark.filterwarnings("ignore:.*the classifier has collapsed", "ignore:training")
STORED = Path(__file__).with_name("release_4d38f56")
EXACT = {"device": "cpu", "precision": "float32"}
TRAINED = {
    "frozen": {"recipe": "paper", "config": "frozen", "backbone": STORED / "resnet", "size": 32},
    "published": {"recipe": "paper", "config": "published", "backbone": STORED / "resnet", "size": 32},
    "finetune": {"recipe": "finetune", "backbone": STORED / "vit", "size": 16},
    "comparator": {"backbone": STORED / "vit", "size": 16},
}
# Each checkpoint is from step 16 of 20. It goes on at another rate, so a run that began anew would differ.
RATES = {"frozen": 0.03, "published": 0.03, "finetune": 0.3, "comparator": 0.003}
NAMES = ["007", "thé", "oat milk", "removed", "answered"]
CORRECTED, NONE_OF_THESE, ANSWERED, PASSED, REMOVED = "1", "6", "12", "7", "9"


def expected(name):
    return json.loads((STORED / "expected.json").read_text(encoding="utf-8"))[name]


def photo(name, folder=STORED):
    return folder / "pool" / f"{name}.png"


def train(kind, rate, **saving):
    options = {"steps": 20, "batch_size": 4, "learning_rate": rate, **TRAINED[kind], **EXACT}
    if kind != "comparator":
        return Recognizer(**options).fit(STORED / "catalog", pool=STORED / "pool", **saving)
    source = [photo(number) for number in range(9)]
    return Comparator(**options).fit(source, [*"aaabbbccc"], pool=STORED / "later", **saving)


def results(model):
    if isinstance(model, Comparator):
        return model.compare(STORED / "later", STORED / "catalog")
    return model.predict_proba(STORED / "later")


def finds(model):
    (scene,) = model.find(STORED / "shelf.png")
    return sorted([*each.box, each.label, each.known] for each in scene.products)


def assert_same(actual, name, tolerance=0.005):
    assert np.ptp(expected(name), axis=0).max() > 0.1 + tolerance
    np.testing.assert_allclose(actual, expected(name), atol=tolerance)


@pytest.mark.parametrize("kind", [*TRAINED, "whole"])
def test_a_model_gives_its_old_results_before_and_after_a_save(kind, tmp_path):
    model = (Comparator if kind == "comparator" else Recognizer).load(STORED / kind, **EXACT)
    assert_same(results(model), kind)
    model.save(tmp_path / "again")
    assert_same(results(type(model).load(tmp_path / "again", **EXACT)), kind)


@pytest.mark.parametrize("kind", ["frozen", "published", "finetune"])
def test_a_trained_model_keeps_its_record_and_takes_a_product(kind):
    model = Recognizer.load(STORED / kind, **EXACT)
    assert len(model.record_.photos) == 15
    model.add([STORED / "shelf.png"], ["shelf"])
    assert model.classes_.tolist() == sorted([*NAMES[:4], "shelf"])


def test_a_finetuned_model_goes_on_learning():
    model = Recognizer.load(STORED / "finetune", **EXACT).update(STORED / "later", {photo(0): "thé"})
    assert model.predict(photo(0)).tolist() == ["thé"] and len(model.review(3)) == 3


def test_the_comparator_names_photos_as_it_did():
    matches = Comparator.load(STORED / "comparator", **EXACT).classify(STORED / "later", STORED / "catalog")
    assert [each.label for each in matches] == expected("matches")


@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="int8 needs x86")
def test_an_int8_model_stays_in_int8(monkeypatch):
    monkeypatch.setattr("abc_cct.nets.kernels.cpu_supports", lambda _: False)  # As where it was stored.
    assert_same(results(Recognizer.load(STORED / "int8")), "int8", tolerance=0.05)


def test_an_int8_model_opens_on_a_processor_without_int8(monkeypatch):
    monkeypatch.setattr("torch.backends.mkldnn.is_available", lambda: False)
    assert_same(results(Recognizer.load(STORED / "int8")), "int8", tolerance=0.05)


@pytest.mark.parametrize("kind", TRAINED)
def test_a_checkpoint_goes_on_as_it_would_have(kind, tmp_path, monkeypatch):
    # `finetune` ends in a fresh fit of `fast`, whose copies the release made of the full-size catalog.
    monkeypatch.setattr("abc_cct.fast.memory.small_copy", lambda picture, _: picture)
    checkpoint = shutil.copy(STORED / f"{kind}.safetensors", tmp_path)
    model = train(kind, RATES[kind] / 10, checkpoint=checkpoint, resume=True)
    assert_same(results(model), f"{kind} resumed", tolerance=0.01)


def test_the_whole_model_finds_what_it_found():
    found, before = finds(Recognizer.load(STORED / "whole", **EXACT)), expected("finds")
    assert len(before) > 3 and [each[4:] for each in found] == [each[4:] for each in before]
    np.testing.assert_allclose([each[:4] for each in found], [each[:4] for each in before], atol=1)


def assert_answers_are_obeyed(model):
    assert model.classes_.tolist() == ["007", "answered", "oat milk", "thé"]
    corrected, answered, stranger = model.recognize([*map(photo, (CORRECTED, ANSWERED, NONE_OF_THESE))])
    assert (corrected.label, corrected.known) == ("thé", True)
    assert (answered.label, answered.known) == ("answered", True)
    assert not stranger.known
    with pytest.warns(UserWarning, match="remembers only"):
        asked = {Path(each.path).name for each in model.review(1000)}
    assert len(asked) > 3
    assert not asked & {photo(each).name for each in (CORRECTED, ANSWERED, NONE_OF_THESE, PASSED)}


def test_the_whole_model_obeys_its_answers_through_an_update_and_a_save(tmp_path):
    """The old photos are not copied, so all comes from the model's own files."""
    for name in ("whole", "vit"):
        shutil.copytree(STORED / name, tmp_path / name)
    model = Recognizer.load(tmp_path / "whole", **EXACT)
    assert_answers_are_obeyed(model)
    model.update(STORED / "later", scenes=False).save(tmp_path / "whole")
    assert model.changes_.photos > 0
    model = Recognizer.load(tmp_path / "whole", **EXACT)
    assert_answers_are_obeyed(model)
    assert [each[:4] for each in finds(model)] == [
        each[:4] for each in finds(Recognizer.load(STORED / "whole", **EXACT))
    ]


def write_inputs():
    import timm
    from PIL import Image
    from safetensors.torch import save_file

    from abc_cct.data.turntable import Product
    from abc_cct.scenes.drawn import draw_shelf

    shutil.copytree(STORED.with_name("format_2") / "backbone", STORED / "vit")
    for name in ("resnet", "catalog", "pool", "later"):
        (STORED / name).mkdir()
    torch.manual_seed(0)
    shape = {"num_classes": 0, "channels": [8, 8, 4, 16], "stem_width": 4}
    save_file(timm.create_model("test_resnet", **shape).state_dict(), STORED / "resnet/model.safetensors")
    (STORED / "resnet/config.json").write_text(
        json.dumps({"architecture": "test_resnet", "model_args": shape})
    )
    for number, name in enumerate(NAMES):
        views = {f"pool/{3 * number + place}": turn for place, turn in enumerate((-15, 15, 30))}
        views |= {f"later/{number}-later": 7} | ({} if name == "answered" else {f"catalog/{name}": 0})
        for file, turn in views.items():
            view = Product.draw(number).view(turn)
            picture = Image.alpha_composite(Image.new("RGBA", view.size, "white"), view).convert("RGB")
            picture.resize((40, 40)).save(STORED / f"{file}.png")
    draw_shelf(3, 2, 4, size=64)[0].save(STORED / "shelf.png")


def write_trained(kind):
    from unittest.mock import patch

    from abc_cct.runtime.checkpoints import Checkpoint

    checkpoint, offer, saves = STORED / f"{kind}.safetensors", Checkpoint.offer, iter(range(16, -99, -1))
    with patch.object(Checkpoint, "offer", lambda *given: next(saves) > 0 and offer(*given)):
        model = train(kind, RATES[kind], checkpoint=checkpoint, checkpoint_every=0)
    model.save(STORED / kind)
    resumed = results(train(kind, RATES[kind] / 10, checkpoint=checkpoint, resume=True))
    assert np.abs(resumed - results(train(kind, RATES[kind] / 10))).max() > 0.03, kind
    return {kind: results(model).tolist(), f"{kind} resumed": resumed.tolist()}


def write():
    from abc_cct.scenes.finder import FinderConfig

    write_inputs()
    stored = {name: values for kind in TRAINED for name, values in write_trained(kind).items()}
    matches = Comparator.load(STORED / "comparator", **EXACT).classify(STORED / "later", STORED / "catalog")
    int8 = Recognizer(backbone=STORED / "vit", size=16, precision="int8")
    int8.fit(STORED / "catalog", pool=STORED / "pool").save(STORED / "int8")

    whole = Recognizer(backbone=STORED / "vit", size=16, **EXACT)
    whole.fit(STORED / "catalog", pool=STORED / "shelf.png", scenes=FinderConfig(composed=40, steps=300))
    whole.update(STORED / "pool", scenes=False)
    mistaken, trusted = whole.recognize([photo(CORRECTED), photo(NONE_OF_THESE)])
    assert mistaken.label != "thé" and trusted.known
    answers = {
        CORRECTED: "thé",
        NONE_OF_THESE: None,
        ANSWERED: "new: answered",
        PASSED: "?",
        REMOVED: "removed",
    }
    whole.update(answers={photo(name): label for name, label in answers.items()})
    whole.remove("removed").save(STORED / "whole")

    stored |= {"int8": results(int8).tolist(), "whole": results(whole).tolist(), "finds": finds(whole)}
    stored["matches"] = [each.label for each in matches]
    (STORED / "expected.json").write_text(json.dumps(stored) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write()
