"""The page of questions, used as a person would use it, in Chromium and in Firefox."""

import csv
import hashlib
import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from abc_cct import InputWarning, Recognizer
from abc_cct.cli import main
from abc_cct.data.images import Picture
from abc_cct.data.turntable import draw_turntable
from abc_cct.fast.memory import small_copy
from abc_cct.nets.embedding import Embedded
from abc_cct.pages.questions import Question, Questions

MILK, ODD = "Arla-Standard-Milk", '=thé, "<b>"'
NAMES = [MILK, "Arla-Sour-Milk", "1664 Blanc", ODD]
TEMPLATES = Path(__file__).parents[1] / "abc_cct/pages/templates"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A folder with a model of four products, its photos of 1,200 pixels, and a page of ten questions."""
    folder, job = tmp_path_factory.mktemp("shop"), draw_turntable(4, views=5)
    for name, pictures in [("catalog", job.catalog.pictures), ("pool", job.pool.pictures)]:
        (folder / name).mkdir()
        for number, picture in enumerate(pictures):
            picture.decode().resize((1200, 1200)).save(folder / name / f"{number}.jpg")
    model = Recognizer(size=56, decide={"pool": True}).fit(folder / "catalog", NAMES, pool=folder / "pool")
    model.save(folder / "my model")
    assert main(["review", str(folder / "my model"), "-o", str(folder / "questions.html")]) == 0
    return folder


@pytest.fixture
def page(visit, shop):
    return visit(shop / "questions.html")


@pytest.fixture
def saved(browser):
    """Saves a page's answers, and returns the labels that are filled in, by their photo's number."""

    def save(page):
        table = browser.download(page, lambda: page.keyboard.press("Control+s"))
        rows = csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines())
        return {number: row["label"] for number, row in enumerate(rows, 1) if row["label"]}

    return save


def state(page):
    """The number of the photo that is shown, and how many are answered."""
    return tuple(int(re.search(r"\d+", page.locator(each).inner_text())[0]) for each in ("#title", "#count"))


def pixels(locator):
    """The width of each picture's file, once it is decoded."""
    width = "x => Object.assign(x, { loading: 'eager' }).decode().then(() => x.naturalWidth)"
    return locator.evaluate_all(f"all => Promise.all(all.map({width}))")


def is_in_view(locator):
    """Whether all of it is in the window, and nothing covers its middle."""
    return locator.evaluate("""each => {
        const { left, top, right, bottom } = each.getBoundingClientRect();
        const isInside = left >= 0 && top >= 0 && right <= innerWidth && bottom <= innerHeight;
        return isInside && each.contains(document.elementFromPoint((left + right) / 2, (top + bottom) / 2));
    }""")


def test_a_double_click_answers_one_photo(page):
    page.locator("#products .option").last.dblclick(delay=40)
    assert state(page) == (2, 1)
    # Two taps are two first clicks. A slow double click comes late, but counts as a second.
    click = (
        "count => document.querySelector('.option').dispatchEvent(new MouseEvent('click', {detail: count}))"
    )
    page.locator("#products .option").first.click(trial=True)
    page.evaluate(f"() => [1, 1].forEach({click})")
    page.locator("#products .option").first.click(trial=True)
    page.evaluate(click, 2)
    assert state(page) == (3, 2)


def test_a_reopened_page_answers_only_the_photo_that_it_shows(browser, page, saved):
    page.keyboard.type("?\n" * 8)
    browser.reload(page)
    page.keyboard.type("n")
    assert state(page) == (9, 8) and is_in_view(page.locator("#photos .zoom"))
    page.keyboard.press("Backspace")
    page.keyboard.type("0\n")
    assert saved(page) == dict.fromkeys(range(1, 9), "?") | {9: "none of these"}


def test_another_spelling_makes_no_product_and_a_new_name_is_offered_again(page, saved):
    page.keyboard.type("Arla Standard Milk\nnew: arla standard milk.\nNone of these\nnew: Oatly\noatly\n")
    page.get_by_role("button", name="Oatly (new)").click()
    assert saved(page) == {1: MILK, 2: MILK, 3: "none of these", **dict.fromkeys([4, 5, 6], "new: Oatly")}


def test_enter_takes_no_doubtful_name(page, saved):
    for doubtful in ["Arla Standrd Milk", "arla milk", ""]:
        page.keyboard.type(f"{doubtful}\n\n")
        assert state(page) == (1, 0) and page.locator(f".option[value='{MILK}']").is_visible()
        page.fill("#search", "")
    for name in ["standard", "Jam"]:  # A part of one name, and a new one, take a second Enter.
        before = state(page)
        page.keyboard.type(f"{name}\n")
        assert state(page) == before and page.locator(".marked").count() == 1
        page.keyboard.type("\n")
    assert saved(page) == {1: MILK, 2: "new: Jam"}


@pytest.mark.parametrize("name", ["nougat 2 u?", "1664 blanc"])
def test_a_name_that_is_typed_outside_the_box_fires_no_shortcut(page, name):
    page.locator("#products .option").first.click()
    page.keyboard.type(f"\n {name}")
    assert state(page) == (2, 1) and page.input_value("#search") == name


def test_the_command_that_is_shown_learns_each_rounds_answers(
    browser, page, shop, cli, tmp_path, monkeypatch
):
    shutil.copytree(shop / "my model", tmp_path / "my model")
    (tmp_path / "Downloads").symlink_to(browser.downloads)
    monkeypatch.chdir(tmp_path)
    for typed, learned in [(f"{ODD}\n1\n", "2 answers learned"), ("new: jam\n", "1 answer learned")]:
        page.keyboard.type(typed)
        assert page.is_hidden("#command")
        table = browser.download(page, page.locator("#save").click)
        program, *arguments = shlex.split(page.inner_text("#command").replace("~/", ""))
        result = cli(*arguments)
        assert program == "abc-cct" and learned in result.out and result.err == ""
    assert (
        "new: 'jam'" in result.out and "'=thé" in table.read_text("utf-8") and not page.locator("b").count()
    )


def test_two_tabs_keep_each_others_answers(browser, visit, page, shop):
    other = visit(shop / "questions.html")
    page.keyboard.type("1\n" * 5)
    other.get_by_text("5 of 10 answered").wait_for()
    other.keyboard.type("2\n")
    page.get_by_text("6 of 10 answered").wait_for()
    page.keyboard.press("Control+z")  # It takes back its own last answer, and not the other tab's.
    assert state(page) == (5, 5)
    browser.reload(page)
    assert state(page) == (5, 5)


def test_a_group_is_named_at_once_and_its_typo_is_corrected_at_once(page, saved):
    page.keyboard.press("Escape")
    page.get_by_text("Name them all").first.click()
    count = page.locator("#photos img").count()
    page.keyboard.type("new: Oatyl\n")
    assert count > 1 and [*saved(page).values()] == ["new: Oatyl"] * count
    for name in ["oatly", "Oatly"]:
        page.get_by_text("Change them all").click()
        page.keyboard.type(f"new: {name}\n")
    assert [*saved(page).values()] == ["new: Oatly"] * count
    page.keyboard.press("Control+z")
    assert [*saved(page).values()] == ["new: oatly"] * count


@pytest.mark.parametrize(
    "refusal",
    [
        "Object.defineProperty(window, 'localStorage', { get() { throw new DOMException('denied') } })",
        "Storage.prototype.setItem = () => { throw new DOMException('full') }",
    ],
    ids=["denied", "full"],
)
def test_a_page_without_storage_says_so_and_works(visit, shop, saved, refusal):
    page = visit(shop / "questions.html", before=refusal)
    may_close = "dispatchEvent(new Event('beforeunload', { cancelable: true }))"
    page.keyboard.type("0\n?\n")
    assert "Save them before you close" in page.get_by_role("alert").inner_text() and not page.evaluate(
        may_close
    )
    assert saved(page) == {1: "none of these", 2: "?"} and page.evaluate(may_close)


def test_answers_are_kept_where_a_storage_that_is_opened_early_drops_them(browser, visit, shop):
    """Chromium does so now and then, and this stand-in always."""
    fickle = """{
        const real = Object.getOwnPropertyDescriptor(window, "localStorage").get;
        let isDrawn = false, storage;
        requestAnimationFrame(() => (isDrawn = true));
        const get = () => (storage ??= isDrawn ? real.call(window) : { getItem: () => null, setItem() {} });
        Object.defineProperty(window, "localStorage", { get });
    }"""
    page = visit(shop / "questions.html", before=fickle)
    page.keyboard.type("?\n" * 3)
    browser.reload(page)
    assert state(page) == (4, 3)


def test_answers_that_the_last_release_left_in_the_browser_are_kept(browser, page, shop, saved):
    digests = [each.photo.digest for each in Recognizer.load(shop / "my model").review()]
    key = hashlib.sha256("".join(digests).encode()).hexdigest()
    old = dict(zip(digests, [MILK, "new: jam", "none of these"], strict=False))
    page.evaluate("pair => localStorage.setItem(...pair)", [key, json.dumps(old)])
    browser.reload(page)
    assert state(page) == (4, 3) and [*saved(page).values()] == [*old.values()]


def test_keys_search_move_undo_and_lead_through_the_overview(page):
    page.keyboard.press("/")
    assert page.evaluate("document.activeElement.id") == "search" and page.input_value("#search") == ""
    for key in ["ArrowRight", "ArrowDown", "Enter"]:
        page.keyboard.press(key)
    assert state(page) == (3, 1)
    page.keyboard.press("Control+z")
    assert state(page) == (2, 0)
    page.keyboard.type("2\n" * 10)
    assert (
        "All are answered" in page.inner_text("#overview")
        and len(pixels(page.locator(".thumbnails img"))) == 10
    )
    page.get_by_role("button", name="Photo 7").click()
    assert page.locator(".option").nth(1).get_attribute("aria-pressed") == "true"
    page.click("#clear")
    assert state(page) == (7, 9)


def test_the_original_is_shown_large_and_zooms(page):
    photo, covers = page.locator("#photos img"), page.locator("#products img")
    width = photo.bounding_box()["width"]
    assert width > 550 and pixels(photo) == [1200] and pixels(covers) == [1000] * 4
    assert all(each.bounding_box()["height"] > 180 and is_in_view(each) for each in covers.all())
    page.click("#photos")
    page.keyboard.type("+")
    assert photo.bounding_box()["width"] == pytest.approx(4 * width, rel=0.05)
    page.locator(".enlarge").first.click()
    assert pixels(page.locator("#pair img")) == [1200, 1000]
    page.get_by_role("button", name="Close").dblclick()
    assert state(page) == (1, 0)


def test_a_photo_whose_file_holds_another_is_shown_as_its_small_copy(visit, shop, tmp_path):
    model = Recognizer.load(shutil.copytree(shop, tmp_path / "shop") / "my model")
    shutil.copy(shop / "catalog/0.jpg", model.review(1)[0].path)
    with pytest.warns(InputWarning, match="only small copies"):
        model.review(1, tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    assert pixels(page.locator("#photos img")) == [160] and "small copy" in page.inner_text("#caption")


def test_a_box_is_shown_in_its_surroundings(visit, shop, tmp_path):
    box = replace(Picture.of(shop / "pool/0.jpg"), box=(400, 400, 600, 700))
    model = Recognizer.load(shop / "my model")._learned
    Questions([Question(small_copy(box, 160), NAMES, True)], model).save(tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    assert pixels(page.locator("#photos img")) == [200 + 2 * 120] and "framed" in page.inner_text("#caption")


def with_products(model, labels, pictures):
    """The model with another catalog, as far as a page reads it."""
    catalog = model.memory.data.catalog.take([0] * len(labels))
    memory = model.memory.with_catalog(Embedded(pictures, catalog.summaries, catalog.clutter), labels)
    return replace(model, predictor=replace(model.predictor, classes=sorted(labels)), memory=memory)


def test_where_products_are_numbers_a_digit_is_a_name(visit, shop, saved, tmp_path):
    model = Recognizer.load(shop / "my model")._learned
    model = with_products(model, [1, 2, 3, 4], model.memory.data.catalog.pictures)
    questions = [Question(each, [4, 3, 2, 1], True) for each in model.memory.data.pool.pictures[:3]]
    Questions(questions, model).save(tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    page.keyboard.type("1\n77\n\njam\n\n")
    assert saved(page) == {1: "1", 2: "new: 77"} and "whole number" in page.inner_text("#hint")


@pytest.fixture(scope="module")
def large_page(shop):
    """A page of 100 questions and 1,000 products. Its pictures are noise, which hardly compresses."""
    model, random = Recognizer.load(shop / "my model")._learned, np.random.default_rng(0)
    names, path = [f"flavor {number:03}" for number in range(1000)], shop / "noise.jpg"

    def noise(count, side):
        Image.fromarray(random.integers(256, size=(side, side, 3), dtype=np.uint8)).save(path)
        kept = small_copy(Picture.of(path.read_bytes()), side)
        return [replace(kept, original=random.bytes(32).hex()) for _ in range(count)]

    model = with_products(model, names, noise(400, 200) + noise(600, 80))
    noise(1, 1000)
    photo = small_copy(Picture.of(path), 160)  # It is encoded once, and takes its bytes a hundred times.
    questions = [Question(photo, names[4 * at : 4 * at + 4], True) for at in range(100)]
    Questions(questions, model).save(shop / "large.html")
    return shop / "large.html"


def test_a_thousand_products_fit_into_30_megabytes_and_are_found_with_their_pictures(
    visit, large_page, saved
):
    assert 20e6 < large_page.stat().st_size < 30e6
    page = visit(large_page)
    page.keyboard.type("flavor 98")
    found = page.locator("#products .option")
    assert "flavor 98" in found.first.inner_text() and min(pixels(found.locator("img"))[:6]) >= 64
    page.keyboard.type("7\n")
    assert saved(page)[1] == "flavor 987"


def test_a_phone_shows_the_photo_and_all_options_at_once(browser, visit, shop):
    page = visit(shop / "questions.html", on_phone=True)
    assert all(map(is_in_view, page.locator("#photos .zoom, .option, #search, header button").all()))
    assert page.locator("#photos").bounding_box()["height"] > 240
    press = page.tap if browser.name == "chromium" else page.click  # Playwright cannot tap in Firefox.
    press(".option >> nth=0")
    assert state(page) == (2, 1) and page.evaluate("document.activeElement.id") != "search"
    press("#all")
    assert page.evaluate("[document.documentElement, overview].every(x => x.scrollWidth <= x.clientWidth)")


def test_the_page_works_in_a_notebook_and_leaves_it_its_keys(browser, visit, shop, tmp_path, monkeypatch):
    model = Recognizer.load(shop / "my model")
    cell = f"<meta charset=utf-8><textarea autofocus></textarea>{model.review(2)._repr_html_()}"
    (tmp_path / "notebook.html").write_text(cell, encoding="utf-8")
    page = visit(tmp_path / "notebook.html")
    frame = page.frame_locator("iframe")
    frame.get_by_text("0 of 2 answered").wait_for()
    assert state(frame) == (1, 0) and page.evaluate("document.activeElement.tagName") != "IFRAME"
    frame.locator(".option").first.click()
    page.keyboard.type("0\n")
    browser.download(page, frame.locator("#save").click)
    exec(
        frame.locator("#command").inner_text().replace("~/Downloads", str(browser.downloads)),
        {"model": model},
    )
    assert model.changes_.answers == 2


def test_every_view_has_a_dark_theme_and_enough_contrast(browser, visit, shop):
    page = visit(shop / "questions.html", before="Storage.prototype.setItem = () => { throw new Error() }")
    page.keyboard.type("1\n")
    browser.download(page, page.locator("#save").click)
    for key in ["ArrowLeft", "m", "Escape", "Escape"]:
        page.keyboard.press(key)
        browser.check_contrast(page)


def test_the_page_uses_nothing_that_came_after_safari_15():
    """The list has the features since Safari 15.4 that such a page would be tempted by."""
    script = (
        r"groupBy|\.with\(|\.to(Sorted|Reversed|Spliced)\(|\(\?<[=!]|withResolvers|fromAsync|showSaveFile"
    )
    script += r"|\.(union|intersection|difference)\(|\.(keys|values|entries)\(\)\.|[pP]opover|checkVisibility"
    script += r"|requestIdleCallback|requestSubmit|\binert\b|static \{"
    style = r"light-dark\(|color-mix\(|@container|@scope|subgrid|&|[(\s]width *[<>]|field-sizing|text-wrap"
    for pattern, files in [(script, "*.js"), (style, "*.css")]:
        texts = [path.read_text(encoding="utf-8") for path in TEMPLATES.glob(files)]
        assert texts and [found[0] for text in texts for found in re.finditer(pattern, text)] == []
