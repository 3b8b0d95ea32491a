"""Reports, as Chromium and Firefox show them."""

import re
from collections import Counter
from dataclasses import replace

import pytest

from abc_cct import InputWarning, Recognizer
from abc_cct.data.collections import read_labeled
from abc_cct.data.turntable import draw_turntable
from abc_cct.fast.recipe import fit_fast
from abc_cct.fast.views import recall
from abc_cct.recognizer.learning import for_fit

LABELS = ['<img src=x onerror="alert(1)">', "a-very-long-name-" * 8, "緑茶 & $2$"]
FIRST, SECOND, THIRD = LABELS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("report")


@pytest.fixture(scope="module")
def tested(job, folder):
    """Each labeled photo's label and result.

    Four photos of the second product are labeled as the third, and one was answered with "none of these".
    """
    (folder / "<b>cut.jpg").write_text("")
    with pytest.warns(UserWarning, match="cut.jpg"):
        model = Recognizer().fit(job / "catalog", LABELS, pool=[job / "pool", folder])
    test = read_labeled(job / "test.csv")
    photos = [picture for label in sorted({*test.labels}) for picture in test.only({label}).pictures[:3]]
    photos += test.only({"product-02"}).pictures[-4:]
    truth = [label for label in LABELS for _ in range(3)] + [THIRD] * 4
    results = model.update(answers={photos[0]: None}).recognize(photos)
    with pytest.warns(InputWarning, match="1 of these pictures were trained on"):
        model.report(folder / "report.html", photos, truth)
    assert results[0].label == FIRST and not results[0].known
    return [*zip(truth, results, strict=True)]


@pytest.fixture
def page(visit, tested, folder):
    return visit(folder / "report.html")


def share(flags):
    return f"{sum(flags)} of {len(flags)} ({sum(flags) / len(flags):.1%})"


@pytest.mark.parametrize("on_phone", [False, True], ids=["desktop", "phone"])
def test_a_report_is_whole_legible_and_fits_the_window(browser, visit, tested, folder, on_phone):
    page = visit(folder / "report.html", on_phone=on_phone)
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length") >= 3 * 11 + 2
    assert "<b>cut.jpg" in page.locator("body").text_content()
    assert page.locator(".miss img").first.bounding_box()["width"] > 300
    browser.check_contrast(page)


def test_known_is_counted_overall_and_for_each_product_and_each_share_has_its_count(page, tested):
    assert share([truth == said.label for truth, said in tested]) in page.inner_text("#right")
    assert share([truth == said.label and said.known for truth, said in tested]) in page.inner_text("#known")
    assert f"false for {share([not said.known for _, said in tested])}" in page.inner_text("#unknown")
    assert "has learned from 1 of 13" in page.inner_text(".warning")
    for row in page.locator(".product").all():
        label, text = row.locator("b").text_content(), row.text_content()
        own = [said for truth, said in tested if truth == label]
        assert f"Named correctly: {share([each.label == label for each in own])}" in text
        assert f"and known: {share([each.label == label and each.known for each in own])}" in text


def test_each_missed_photo_stands_beside_the_right_and_the_chosen_product(page, tested):
    missed = [(truth, said) for truth, said in tested if truth != said.label or not said.known]
    rows = page.locator(".miss")
    assert rows.count() == len(missed) >= 5
    for truth, said in missed:
        pictures = rows.filter(has_text=said.name.rpartition("/")[2]).locator("img").all()
        assert [each.get_attribute("alt") for each in pictures[1:]] == [*dict.fromkeys([truth, said.label])]
        assert len({each.bounding_box()["y"] for each in pictures}) == 1
    rows.first.scroll_into_view_if_needed()
    assert rows.first.locator("img").first.evaluate("x => x.decode().then(() => x.naturalWidth)") == 224


def test_only_confused_products_are_look_alikes(page, tested):
    confused = Counter(frozenset([truth, said.label]) for truth, said in tested if truth != said.label)
    pairs = page.locator(".pair").all()
    assert [{*each.locator("a").all_text_contents()} for each in pairs] == [*confused] == [{SECOND, THIRD}]
    assert f"Confused in {confused.total()} of their 10 labeled photos" in pairs[0].inner_text()


def test_weak_products_come_first_and_the_decisions_last(page):
    headings = page.locator("h2").all_text_contents()
    assert headings[:2] == ["What to do next", "Weak products"] and headings[-1] == "What the fit decided"
    assert page.locator(".product b").all_text_contents() == [THIRD, FIRST, SECOND]


def test_a_threshold_accepts_its_count_and_no_shorter_number_does(page, tested):
    lines = re.findall(r"\((\d+) of 13\), from confidence ([\d.]+)\.", page.inner_text("#accepted"))
    assert len(lines) == 2
    for count, threshold in lines:
        coarser = 10 ** (len(threshold.partition(".")[2]) - 1)
        nearest = [(int(float(threshold) * coarser) + step) / coarser for step in (0, 1)]
        exact, *others = (sum(x.confidence >= bar for _, x in tested) for bar in [float(threshold), *nearest])
        assert exact == int(count) and exact not in others


@pytest.fixture(scope="module")
def named_by_answers(folder):
    """Reports on shop photos: before answers name a product, after, and as an earlier release saved that."""
    job = draw_turntable(4, views=6, shop=True)
    old, new = {*job.catalog.labels[:3]}, {job.catalog.labels[3]}
    model, test = Recognizer(size=112).fit(job.catalog.only(old), pool=job.pool.pictures), job.test.only(old)
    model.report(folder / "before.html", test)
    model.update(answers=dict.fromkeys(job.pool.only(new).pictures[:2], "new: jam"))
    assert model._learned.baseline.classes == sorted(old)
    model.report(folder / "after.html", test)
    with_answer = fit_fast(recall(for_fit(model._learned.memory, None).alone(), None))[0]
    model._learned = replace(model._learned, baseline=with_answer)
    model.report(folder / "earlier.html", test)
    return model, test


def test_a_product_that_answers_name_leaves_the_catalog_alone_as_it_was(visit, named_by_answers, folder):
    before, *others = (
        visit(folder / f"{x}.html").inner_text("#alone") for x in ("before", "after", "earlier")
    )
    assert others == [before] * 2
    model, test = named_by_answers  # The answered photo in the catalog would have changed the figure.
    spoiled = model._learned.baseline.recognize(test.pictures, model._embedder)
    assert share([x.label == y for x, y in zip(spoiled, test.labels, strict=True)]) not in before


@pytest.mark.parametrize("has_memory", [True, False])
def test_a_model_of_which_only_an_answered_product_is_left_has_no_catalog_alone(job, has_memory):
    model, photo = Recognizer.load(job / "model"), job / "test/0000.jpg"
    catalog = model.classes_.tolist()
    model.update(answers={photo: "new: jam"})
    model._learned = replace(model._learned, memory=model._learned.memory if has_memory else None)
    assert model.remove(catalog).diagnose([job / "test/0001.jpg"], ["jam"]).baseline is None
