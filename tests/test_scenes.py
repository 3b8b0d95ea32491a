"""Finding products in whole photos, with one small model of the demo's shelves."""

import csv
import io
import json
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import pytest
import timm
import torch
from PIL import Image, ImageOps
from torchvision.ops import box_iou

from abc_cct import InputError, Recognizer
from abc_cct.data.clips import write_clip
from abc_cct.data.collections import read_labeled, read_unlabeled
from abc_cct.data.images import Picture
from abc_cct.data.turntable import draw_turntable, write_turntable
from abc_cct.experiments import finding as _finding
from abc_cct.nets.embedding import Embedder
from abc_cct.pages.demo import run_shelf_demo
from abc_cct.scenes.drawn import draw_shelf
from abc_cct.scenes.finder import Finder, FinderConfig, fit_finder
from abc_cct.scenes.grids import PATCH, _spans

SMALL, TINY = FinderConfig(composed=20, steps=120), FinderConfig(composed=1, steps=20)
SURE = 0.45  # A head that is trained so briefly is less sure than a full one.
CORNERS = ["x0", "y0", "x1", "y1"]


@pytest.fixture(scope="module")
def shelves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    write_turntable(draw_turntable(3, views=2), folder)
    with patch("abc_cct.recognizer.finding.SURE", SURE):
        assert run_shelf_demo(folder, Recognizer(), (1, 4), SMALL)["ap50_without_names"] == 1
        yield folder / "shelves"


@pytest.fixture(scope="module")
def model(shelves):
    return Recognizer.load(shelves / "model")


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def overlaps(boxes, truth, zoom=1):
    true = zoom * torch.tensor([each.box for each in truth.pictures]).float()
    return box_iou(torch.as_tensor(boxes).float().view(-1, 4), true)


def is_one_each(boxes, truth, zoom=1):
    hits = overlaps(boxes, truth, zoom) > 0.5
    return bool((hits.sum(dim=0) == 1).all() and (hits.sum(dim=1) == 1).all())


def test_the_products_in_the_pools_photos_become_the_pool(model):
    assert len(model.record_.photos) == 3 * 4


def test_find_lists_counts_and_draws_each_photo_and_names_a_damaged_one(cli, shelves, tmp_path):
    Image.new("RGB", (300, 200), "gray").save(tmp_path / "0.png")
    (tmp_path / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    photos, output = [shelves / "test.csv", tmp_path / "0.png", tmp_path / "cut.jpg"], tmp_path / "found.csv"
    result = cli("find", shelves / "model", *photos, "-o", output, "--draw", tmp_path / "drawn")
    assert result.status == 0 and "cut.jpg" in result.err

    *found, empty = table(output.read_text())
    truth = draw_shelf(3, 1, 4)[1]
    assert [*empty] == ["path", "label", "confidence", "known", *CORNERS]
    assert empty["path"].endswith("0.png") and empty["label"] == empty["x0"] == ""
    assert is_one_each([[int(row[each]) for each in CORNERS] for row in found], truth)
    assert [row["label"] for row in sorted(found, key=lambda row: int(row["x0"]))] == truth.labels
    assert f"{truth.labels.count(truth.labels[0])}  {truth.labels[0]}\n" in result.out
    assert "0.png: nothing found" in result.out
    assert {path.name for path in (tmp_path / "drawn").iterdir()} == {"0.found.jpg", "0-2.found.jpg"}


def test_a_second_search_leaves_out_the_drawings_of_the_first(cli, shelves, tmp_path):
    draw_shelf(3, 1, 2)[0].save(tmp_path / "aisle.jpg")
    first, second = (cli("find", shelves / "model", tmp_path, "--draw", tmp_path / "drawn") for _ in "12")
    assert second.out == first.out and "aisle.found.jpg" in second.err
    assert [path.name for path in (tmp_path / "drawn").iterdir()] == ["aisle.found.jpg"]
    named = cli("find", shelves / "model", *sorted(tmp_path.rglob("*.jpg")))
    assert named.out == first.out and "aisle.found.jpg is a drawing" in named.err


def test_a_drawing_that_was_edited_is_not_replaced(cli, shelves, tmp_path):
    draw_shelf(3, 1, 2)[0].save(photo := tmp_path / "aisle.jpg")
    cli("find", shelves / "model", photo, "--draw", tmp_path)
    Picture.of((drawing := tmp_path / "aisle.found.jpg").read_bytes()).decode().rotate(180).save(drawing)
    edited = drawing.read_bytes()
    assert [cli("find", shelves / "model", photo, "--draw", tmp_path).status for _ in "12"] == [0, 0]
    assert drawing.read_bytes() == edited
    assert {path.name for path in tmp_path.glob("*.found.jpg")} == {drawing.name, "aisle-2.found.jpg"}


def test_a_threshold_keeps_the_candidates_of_that_confidence(model, shelves):
    every = model.find(shelves / "test", threshold=0)[0].products
    middle = (every[1].confidence + every[2].confidence) / 2
    some = model.find(shelves / "test", threshold=middle)[0].products
    assert [each.box for each in some] == [each.box for each in every[:2]]
    with pytest.raises(InputError, match="from 0 to 1"):
        model.find(shelves / "test", threshold=50)


def test_a_threshold_copied_from_a_row_keeps_that_row(cli, shelves):
    def table(threshold):
        return cli("find", shelves / "model", shelves / "test", "--threshold", threshold).out.splitlines()[1:]

    for row in table(0)[:3]:
        assert row in table(row.split(",")[2])


def test_a_product_outside_the_catalog_is_listed_and_not_known(model):
    photo, truth = draw_shelf(40, 1, 3, seed=5)
    assert not {*truth.labels} & {*model.classes_}
    (scene,) = model.find(photo)
    assert is_one_each([each.box for each in scene.products], truth) and scene.counts == {None: 3}


@pytest.mark.parametrize(("zoom", "orientation"), [(1, 6), (9, 1)], ids=["turned", "decoded reduced"])
def test_boxes_are_in_pixels_of_the_photo_as_a_viewer_shows_it(model, tmp_path, zoom, orientation):
    photo, truth = draw_shelf(3, 1, 3, seed=4)
    (exif := Image.Exif())[0x0112] = orientation
    stored = ImageOps.scale(photo, zoom).rotate(90 * (orientation == 6), expand=True)
    stored.save(path := tmp_path / "photo.jpg", exif=exif)
    assert zoom == 1 or Picture.of(path).decode(at_least=224).width < stored.width
    assert is_one_each([each.box for each in model.find(path)[0].products], truth, zoom)


def test_a_product_across_a_seam_is_one_and_equal_neighbors_are_two(model):
    photo, truth = draw_shelf(1, 1, 9, size=90)
    seam = PATCH * _spans(round(photo.width / PATCH))[0][1].stop
    assert any(each.box[0] + PATCH < seam < each.box[2] - PATCH for each in truth.pictures)
    boxes, scores = model._learned.finder.look(photo, model._embedder, zoom=1)
    assert is_one_each(boxes[scores >= SURE], truth)


def test_two_hundred_small_products_in_twelve_megapixels_are_found(model):
    photo, truth = draw_shelf(6, 10, 20, size=100)
    large = ImageOps.scale(photo, 3, Image.Resampling.BILINEAR)
    boxes, scores = model._learned.finder.search(large, model._embedder)
    assert large.width * large.height > 11e6 and is_one_each(boxes[scores >= SURE], truth, 3)


def test_evaluate_scores_finding_and_names_a_bad_box(cli, shelves):
    header, first, _, *rest = (shelves / "test.csv").read_text().splitlines()
    ignored = ",".join(["test/0.jpg", "_ignore", *first.split(",")[2:]])
    more = ["test/0.jpg,product-01,0,0,20,20", "test/0.jpg,product-01,5000,0,5050,50"]
    (shelves / "edited.csv").write_text("\n".join([header, ignored, *rest, *more]))
    result = cli("evaluate", shelves / "model", shelves / "edited.csv", "--json")
    figures = json.loads(result.out)["finding"]
    assert [figures[each] for each in ("right", "wrong", "missed")] == [2, 1, 1]
    assert "5000" in result.err and "_ignore" not in result.err


def test_update_finds_the_products_in_new_photos_and_review_asks_about_boxes(shelves, tmp_path):
    draw_shelf(3, 1, 2, seed=7)[0].save(tmp_path / "new.png")
    model = Recognizer.load(shelves / "model").update(tmp_path / "new.png")
    model.review(2, questions := tmp_path / "questions.csv")
    assert len(model.record_.photos) == 3 * 4 + 2 and model._learned.finder
    assert [int(row["x1"]) > int(row["x0"]) for row in table(questions.read_text())] == [True] * 2


def test_add_searches_its_photos_too_and_no_photo_is_searched_twice(shelves, tmp_path):
    draw_shelf(3, 1, 2, seed=7)[0].save(photo := tmp_path / "new.png")
    model = Recognizer.load(shelves / "model").add(draw_turntable(4, views=1).catalog.take([3]), pool=photo)
    assert len(model.record_.photos) == 3 * 4 + 2
    with patch("abc_cct.recognizer.finding._search", side_effect=AssertionError):
        assert model.update(photo).changes_.photos == 0
    draw_shelf(3, 1, 2, seed=8)[0].save(photo)
    assert model.update(photo).changes_.photos == 2


def test_the_report_shows_the_boxes(shelves):
    page = (shelves / "report.html").read_text("utf-8")
    assert all(text in page for text in ["AP50: 100.0%", "0.jpg: 4 found, 0 missed", 'class="scene"'])


def test_the_head_learns_from_given_boxes_and_not_from_names_or_order(tiny_vit):
    embedder, catalog = Embedder(str(tiny_vit), 56), draw_turntable(2, views=2).catalog.pictures
    boxes = draw_shelf(2, 1, 3)[1].pictures
    bad = [replace(boxes[0], box=box) for box in [(9, 9, 9, 50), (900, 0, 950, 50)]]
    plain, taught, again = (
        fit_finder(*job, embedder, config).to_bytes()
        for *job, config in [
            (catalog, [], TINY),
            (catalog, boxes, TINY),
            (catalog[::-1], bad + boxes[::-1], replace(TINY, real=2)),  # Another key, so it is not cached.
        ]
    )
    assert plain != taught == again


def fit_on_timm(folder, architecture, **shape):
    network = timm.create_model(architecture, **shape)
    timm.models.save_for_hf(network, folder, model_args=shape, safe_serialization=True)
    embedder, catalog = Embedder(str(folder)), draw_turntable(2, views=1).catalog.pictures
    return fit_finder(catalog, [], embedder, FinderConfig(composed=1, steps=20)), embedder


@pytest.mark.parametrize("patch", [16, 32])
def test_a_timm_transformer_finds_at_its_own_patch_size(tmp_path, patch):
    finder, embedder = fit_on_timm(tmp_path, "test_vit", patch_size=patch, depth=2, dynamic_img_size=True)
    assert Finder.from_bytes(finder.to_bytes()).stride == patch
    finder.search(Image.new("RGB", (150, 90)), embedder)


def test_a_backbone_of_a_fixed_size_is_refused(tmp_path):
    with pytest.raises(InputError, match="takes pictures of any size"):
        fit_on_timm(tmp_path, "test_vit", depth=2, dynamic_img_size=False)


def test_a_model_that_cannot_find_says_which_command_makes_one(cli, job, tmp_path):
    result = cli("find", job / "model", job / "test")
    assert result.status == 2 and "abc-cct fit CATALOG [POOL] --scenes" in result.err
    result = cli("fit", job / "catalog.csv", "--scenes", "--recipe", "paper", "-o", tmp_path / "model")
    assert result.status == 2 and "fast recipe" in result.err


def test_a_clip_is_searched_frame_by_frame(cli, shelves, tmp_path):
    photos = [draw_shelf(3, 1, 2, seed=seed)[0].resize((280, 200)) for seed in (0, 2)]
    write_clip(tmp_path / "walk.mp4", [photo for photo in photos for _ in range(15)])
    rows = table(cli("find", shelves / "model", tmp_path / "walk.mp4", "--draw", tmp_path / "drawn").out)
    times = Counter(row["path"].split("walk.mp4#t=")[1] for row in rows)
    assert [*times.values()] == [2, 2]
    assert {path.name for path in (tmp_path / "drawn").iterdir()} == {f"walk-{x}s.found.jpg" for x in times}


def test_the_experiment_runs(shelves, monkeypatch):
    catalog, test = read_labeled(shelves.parent / "catalog.csv"), read_labeled(shelves / "test.csv")
    job = _finding._Shelves(
        catalog, read_unlabeled(shelves / "pool.csv")[:4], test, SMALL
    )  # Its head is cached.
    monkeypatch.setattr(_finding, "_load", lambda name: job)
    results = {name: _finding.rows("smoke")[name]() for name in ("drawn/photos", "drawn/speed")}
    assert all(text in _finding.format_results(results, "smoke") for text in ["| 100.0 |", "beside predict"])
