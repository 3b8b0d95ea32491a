"""Reports in a real browser: Chromium, if it is on the path."""

import pytest

from abc_cct import Recognizer

LABELS = ['<img src=x onerror="alert(1)">', "緑茶 & $2$", "a-very-long-name-" * 8]


@pytest.fixture(scope="module")
def report(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "<b>cut.jpg").write_text("")
    with pytest.warns(UserWarning, match="cut.jpg"):
        model = Recognizer().fit(job / "catalog", LABELS, pool=[job / "pool", folder])
    model.report(folder / "report.html", job / "catalog", LABELS[::-1])
    return folder / "report.html"


@pytest.mark.parametrize("width", [1280, 360])
def test_a_report_is_whole_quiet_and_fits_the_window(browser, report, width):
    page, complaints = browser.new_page(viewport={"width": width, "height": 800}), []
    for event in ("console", "pageerror", "request"):
        page.on(event, complaints.append)
    page.goto(report.as_uri())
    assert [getattr(each, "url", each) for each in complaints] == [report.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length") >= 3 * 11 + 2

    assert page.locator("h2").first.text_content() == "What to do next"
    assert page.locator(".product b").all_text_contents() == sorted(LABELS)
    assert all(text in page.locator("body").text_content() for text in ["<b>cut.jpg", "taken for", "alone"])


def test_a_report_says_what_share_can_be_accepted(report):
    assert all(f"Accepted at {level}% precision: " in report.read_text("utf-8") for level in (95, 99))
