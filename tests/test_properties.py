"""What must hold for any input. The examples are the same in every run."""

import json
import shutil
import unicodedata
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from abc_cct import Comparator, InputError, Recognizer
from abc_cct.curriculum.ranking import grow_bags
from abc_cct.data.collections import read_labeled
from abc_cct.data.images import Picture
from abc_cct.data.tables import PATH_COLUMNS, Row, format_csv, manifest_rows, parse_table
from abc_cct.data.turntable import draw_turntable
from abc_cct.distances.cosine import CosineDistance
from abc_cct.recognizer.ordering import order_pool

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
pytestmark = pytest.mark.filterwarnings("ignore::abc_cct.InputWarning")

STORED = Path(__file__).with_name("format_1")
SEEDS = st.integers(0, 2**32 - 1)
TEXT = st.text(
    st.sampled_from("'\" =+-@,;|\t\r\na0é电")
    | st.characters(codec="utf-8", min_codepoint=32, exclude_categories=["Cn"]),
    min_size=1,
)
LABELS = TEXT.map(lambda text: unicodedata.normalize("NFC", text))


def noise(seed, count):
    return list(np.random.default_rng(seed).integers(256, size=(count, 8, 8, 3), dtype=np.uint8))


@given(SEEDS, st.integers(1, 5), st.integers(1, 30), st.sampled_from(["mean", "min"]))
def test_a_ranking_is_a_permutation_that_ignores_input_order(seed, classes, count, set_distance):
    generator = torch.Generator().manual_seed(seed)
    catalog, pool = torch.randn(classes + count, 6, generator=generator).split([classes, count])
    shuffle = torch.randperm(count, generator=generator)
    plain, shuffled = (
        grow_bags(CosineDistance(torch.cat([catalog, each])), torch.arange(classes), set_distance)[0]
        for each in (pool, pool[shuffle])
    )
    assert sorted(plain.tolist()) == [*range(count)] and shuffle[shuffled].equal(plain)


@settings(max_examples=30)
@given(st.data(), st.sampled_from(["angle", "local", "random"]))
def test_ties_do_not_follow_the_input_order_either(data, distance):
    pictures = [
        Picture(str(row), Image.new("RGB", (8, 8), (row % 5, 0, 0)), (row % 2 * 90, 0)) for row in range(9)
    ]
    catalog = draw_turntable(1, views=2).catalog
    assert order_pool(catalog, data.draw(st.permutations(pictures)), distance) == order_pool(
        catalog, pictures, distance
    )


@given(st.lists(st.tuples(TEXT, LABELS, st.floats(-360, 360))))
def test_a_manifest_round_trips(rows):
    table = format_csv(["path", "label", "azimuth"], rows).encode()
    assert manifest_rows(parse_table("a.csv", table, PATH_COLUMNS), labeled=True) == [
        Row(path, label, (turn, 0)) for path, label, turn in rows
    ]


@settings(max_examples=12)
@given(
    SEEDS,
    st.lists(LABELS, min_size=1, max_size=4) | st.lists(st.integers(-9, 9), min_size=1, max_size=4),
    st.integers(0, 30),
)
def test_a_saved_model_predicts_the_same(tiny_vit, seed, labels, count):
    pictures = noise(seed, len(labels) + count + 3)
    model = Recognizer(backbone=tiny_vit, size=28).fit(
        pictures[: len(labels)], labels, pool=pictures[len(labels) : -3]
    )
    with TemporaryDirectory() as folder:
        model.save(folder)
        loaded = Recognizer.load(folder)
    assert loaded.recognize(pictures[-3:]) == model.recognize(pictures[-3:])
    assert loaded.classes_.tolist() == sorted({*labels})


def mutated(data, content):
    """With a few spans replaced by other bytes."""
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        content = (
            content[:start]
            + data.draw(st.binary(max_size=4))
            + content[start + data.draw(st.integers(0, 4)) :]
        )
    return content


@given(st.data(), st.sampled_from(["utf-8", "utf-16", "cp1252"]), st.booleans())
def test_a_mutated_manifest_or_zip_gives_pictures_or_our_error(job, data, encoding, is_zip):
    manifest = 'path;label;azimuth\r\na.jpg;"thé; vert";22,5\r\nb.zip/b.jpg;007;\r\n'.encode(encoding)
    with TemporaryDirectory() as folder:
        shutil.copy(job / "catalog/0000.jpg", Path(folder, "a.jpg"))
        with zipfile.ZipFile(archive := Path(folder, "b.zip"), "w", zipfile.ZIP_DEFLATED) as zipped:
            zipped.writestr(zipfile.ZipInfo("b.jpg"), b"P6 1 1 255 abc", zipfile.ZIP_DEFLATED)
        (path := Path(folder, "a.csv")).write_bytes(manifest)
        (target := archive if is_zip else path).write_bytes(mutated(data, target.read_bytes()))
        with suppress(InputError):
            assert all(picture.decode().mode == "RGB" for picture in read_labeled(path).pictures)


def leaves(node):
    """Every place in some JSON, as (container, key)."""
    for key in node if isinstance(node, dict) else range(min(2, len(node))) if isinstance(node, list) else []:
        yield node, key
        yield from leaves(node[key])


def use(kind, folder):
    with warnings.catch_warnings(action="ignore"):
        if kind == "comparator":
            assert 0 <= Comparator.load(folder).compare(noise(0, 1), noise(1, 1))[0, 0] <= 1
        else:
            (result,) = (model := Recognizer.load(folder)).recognize(noise(0, 1))
            assert 0 <= result.confidence <= 1 and result.label in model.classes_
            return model


@pytest.mark.parametrize("kind", [Recognizer, Comparator])
def test_any_wrong_value_in_a_header_is_noticed(tmp_path, kind):
    path = shutil.copytree(STORED, tmp_path / "copy") / kind.__name__.lower() / "model.json"
    for node, key in [*leaves(header := json.loads(path.read_text(encoding="utf-8")))]:
        right = node[key]
        for node[key] in ("x", -1, 10**12, float("nan"), [[]]):
            path.write_text(json.dumps(header))
            with pytest.raises(InputError, match=r"damaged|is not an abc-cct|needs a newer"):
                kind.load(path.parent)
        node[key] = right
    path.write_text(json.dumps(header))
    kind.load(path.parent)


@settings(max_examples=60)
@given(st.data(), st.sampled_from(["recognizer", "comparator"]))
def test_a_mutated_model_file_gives_a_result_or_our_error(data, kind):
    with TemporaryDirectory() as scratch:
        folder = shutil.copytree(STORED, Path(scratch, "copy")) / kind
        path = data.draw(st.sampled_from(sorted(folder.glob("[!.]*"))))
        path.write_bytes(mutated(data, path.read_bytes()))
        try:
            model = use(kind, folder)
        except InputError as error:
            assert str(folder) in str(error) and path.name.partition(".")[0] not in ("record", "baseline")
            return
        if (
            model
            and path.read_bytes() != (STORED / kind / path.name).read_bytes()
            and path.name != "model.json"
        ):
            with pytest.raises(InputError, match="restore the file"):  # A save would make the loss final.
                model.add(noise(2, 1), ["new"])
        elif model:
            model.add(noise(2, 1), ["new"])
