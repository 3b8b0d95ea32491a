"""An exported file answers as its model does, with nothing but ONNX Runtime and Pillow."""

import json
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

from abc_cct import Recognizer
from abc_cct.data.images import Picture
from abc_cct.data.turntable import draw_turntable
from abc_cct.experiments.speed_embedding import served, time_peers
from abc_cct.nets.backbones import load_backbone
from abc_cct.nets.vit import ViTConfig
from abc_cct.nets.weights import random_vit
from abc_cct.recognizer import export as _export
from abc_cct.runtime.errors import InputError


@pytest.fixture(scope="module")
def shop():
    return draw_turntable(5, views=4, shop=True)


@pytest.fixture(scope="module")
def fitted(shop, tiny_vit):
    """Without a pool, each photo weighs its own patches. Two products have a second picture."""
    catalog = shop.catalog + shop.pool.take([0, -1])
    labels = [f"té {label}" for label in catalog.labels]
    model = Recognizer(backbone=tiny_vit, size=56, precision="float32", decide={"keypoints": False})
    return model.fit(catalog.pictures, labels)


@pytest.fixture(scope="module")
def exported(fitted, tmp_path_factory):
    fitted.export(file := tmp_path_factory.mktemp("export") / "model.onnx")
    return file


@pytest.mark.parametrize(("count", "size"), [(1, (56, 56)), (2, (640, 427)), (7, (90, 131)), (1, (1, 1))])
def test_any_size_and_batch_gives_the_models_answers(fitted, exported, shop, count, size):
    photos = (shop.test + shop.catalog).pictures[-9:][:count]
    pictures = np.stack([np.asarray(photo.decode().resize(size)) for photo in photos])
    session = _export.onnx_session(exported.read_bytes())
    probabilities, known = session.run(["probabilities", "known"], {"pictures": pictures})
    expected = fitted.recognize(list(pictures))
    np.testing.assert_allclose(probabilities, [each.probabilities for each in expected], atol=0.01)
    assert known.tolist() == [each.known for each in expected]
    assert json.loads(session.get_modelmeta().custom_metadata_map["labels"]) == fitted.classes_.tolist()


def test_the_file_needs_no_torch_and_names_no_path(fitted, exported, shop, tmp_path):
    paths = [tmp_path / f"{number}.jpg" for number in range(5)]
    for path, photo in zip(paths, shop.test.pictures, strict=False):
        photo.decode().save(path)
    expected = [[each.label, each.known] for each in fitted.recognize(paths)]
    assert served(exported, [Picture.of(path) for path in paths]) == expected
    assert b"site-packages" not in exported.read_bytes() and b"abc_cct/" not in exported.read_bytes()


@pytest.mark.parametrize("drift", ["patches", "resize", "known"])
def test_a_file_that_disagrees_is_not_written(fitted, exported, monkeypatch, tmp_path, drift):
    """The graph is kept, and the model that it is checked against is changed."""
    monkeypatch.setattr(_export, "_graph", lambda *_: exported.read_bytes())
    model = fitted._fitted()
    fixed = {name: replace(kind, by_photo=False) for name, kind in model.predictor.others.items()}
    changes = {"patches": {"others": fixed}, "resize": {}, "known": {"threshold": 99.0}}[drift]
    if drift == "resize":
        monkeypatch.setattr(
            "abc_cct.nets.embedding.letterbox", lambda image, size: np.array(image.resize((size, size)))
        )
    (file := tmp_path / "model.onnx").write_bytes(exported.read_bytes())
    with pytest.raises(InputError, match="disagrees with the model"):
        _export.export_model(replace(model, predictor=replace(model.predictor, **changes)), file)
    assert file.read_bytes() == exported.read_bytes()


def test_the_command(fitted, exported, cli, monkeypatch, tmp_path):
    fitted.save(model := tmp_path / "model")
    graph, file = onnx.load(exported), tmp_path / "new/model.onnx"
    graph.ClearField("doc_string")  # The seal.
    monkeypatch.setattr(_export, "_graph", lambda *_: graph.SerializeToString())
    for _ in range(2):
        assert "5 products" in cli("export", model, "-o", file).out
    assert file.read_bytes() == exported.read_bytes()
    graph.producer_name = "a quantizer"
    onnx.save(graph, file)
    assert "was edited" in cli("export", model, "-o", file).err and onnx.load(file) == graph
    wrong = cli("export", model, "-o", tmp_path / "photo.jpg")
    assert wrong.status == 2 and ".onnx file" in wrong.err
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    bare = cli("export", model, "-o", tmp_path / "other.onnx")
    assert bare.status == 2 and "needs onnxscript" in bare.err and "[onnx]" in bare.err


def test_a_model_too_large_for_one_file_is_refused_before_it_is_traced(fitted, monkeypatch, tmp_path):
    backbone = load_backbone(fitted._embedder.weights, 56)
    weights = [*backbone.network.parameters(), *_export._tensors(fitted._fitted().predictor).values()]
    monkeypatch.setattr(_export, "_MOST_BYTES", sum(each.nbytes for each in weights) - 1)
    monkeypatch.delattr(_export, "trace_to_onnx")
    with pytest.raises(InputError, match="an ONNX file holds less than 2"):
        fitted.export(tmp_path / "model.onnx")


def test_a_model_in_int8_is_read_in_int8_and_exported(shop, tiny_vit, tmp_path):
    rounded = Recognizer(backbone=tiny_vit, size=56, precision="int8", decide={"patches": 0.7})
    rounded.fit(shop.catalog.pictures, shop.catalog.labels, pool=shop.pool.pictures).save(tmp_path / "model")
    loaded, photos = Recognizer.load(tmp_path / "model"), shop.test.pictures
    np.testing.assert_array_equal(loaded.predict_proba(photos[:1]), rounded.predict_proba(photos)[:1])
    assert loaded._fitted().predictor.patches and loaded.export(tmp_path / "model.onnx") < 0.03


@pytest.mark.slow
def test_the_benchmark_runs():
    figures = time_peers(1, random_vit(ViTConfig(16, 1, 2, 32, 14, 28)), 56)
    assert figures["onnxruntime_int8_per_second"] > 0 and figures["int8_per_second"] > 0
