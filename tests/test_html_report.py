"""The HTML page, in a real browser."""

import shutil

import pytest
import report_samples as samples
from report_samples import CONTROLS_SHOWN, HOSTILE

from pplreg.core.result import Result
from pplreg.report import html

SHOWN = HOSTILE + CONTROLS_SHOWN


@pytest.fixture(scope="module")
def tab():
    playwright = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path)
        # Without the page's own policy, so that it cannot hide a fault in the escaping.
        yield browser.new_page(bypass_csp=True, offline=True)
        browser.close()


@pytest.fixture
def show(tab, tmp_path):
    """Opens a result's page, which must ask for nothing but itself."""
    path, requests = tmp_path / "report.html", []

    def note(request):
        requests.append(request.url)

    def open_page(result: Result):
        path.write_text(html.render(result), encoding="utf-8")
        tab.goto(path.as_uri())
        return tab

    tab.on("request", note)
    yield open_page
    tab.remove_listener("request", note)
    assert set(requests) == {path.as_uri()}


def texts(parent, selector: str) -> list[str]:
    return parent.locator(selector).all_text_contents()


def card(page, name: str):
    return page.locator(f".case:has(> summary b:text-is('{name}'))")


def extent(parent, selector: str) -> dict[str, float]:
    """In the chart's own coordinates, where y grows downwards."""
    script = "e => { const b = e.getBBox(); return {left: b.x, top: b.y, bottom: b.y + b.height} }"
    return parent.locator(selector).evaluate(script)


def test_failures_come_first_and_open(show):
    page = show(samples.mixed())
    assert page.inner_text("h1").startswith("FAIL: ")
    assert texts(page, ".case[open] > summary b") == ["dead", "nan", "racy", "split", "wrong", "absent"]
    assert texts(page, ".case:not([open]) > summary b") == ["close", "same", "gpu"]
    assert texts(card(page, "dead"), "pre") == ["  loading\nassert failed\n"]
    assert card(page, "nan").locator("path.gap").count() == 2
    assert texts(card(page, "split"), ".parity p")[-1] == "Control: only one is off"
    assert texts(card(page, "split"), "figure h3") == ["Distance from its flash-attn twin"]
    assert texts(card(page, "racy"), ".reruns td:nth-child(2)") == ["9", "1"]
    assert "An odd pass against the usual one" in texts(card(page, "racy"), "h3")
    page.click("nav a:text-is('wrong')")
    assert texts(page, ":target > summary b") == ["wrong"]
    card(page, "close").locator("> summary").click()
    assert card(page, "close").locator("path.band").is_visible()
    assert not card(page, "close").locator("path.over, tr.bad").count()


def test_a_regression_is_drawn_against_its_limits(show):
    case = samples.regressed()
    page = show(samples.with_cases(case))
    assert texts(page, ".evidence li") == case.evidence
    assert texts(page, ".next code") == [case.next_command]
    assert page.locator(".measures tr.bad").count() == sum(m.failed for m in case.comparison.measures)
    assert texts(page, ".body .panels h3")[0] == "Against its baseline"
    band, over = extent(page, "path.band"), extent(page, "path.over")
    assert over["top"] < band["top"] <= over["bottom"] <= band["bottom"]
    ticks = page.get_by_role("img", name="Change by chunk").locator("g[text-anchor=middle] text")
    places = {tick.text_content(): int(tick.get_attribute("x")) for tick in ticks.all()}
    assert places[str(samples.FAULT_CHUNK - 1)] < over["left"] < places[str(samples.FAULT_CHUNK)]
    mean, limit, floor = (extent(page, f"path.{style}") for style in ("mean", "limit", "floor"))
    assert mean["top"] < limit["top"] < floor["top"] < mean["bottom"]
    assert (texts(page, ".tokens bdi"), texts(page, ".tokens mark")) == ([r"the quick\n"], [" fox"])
    assert texts(page, ".differs th") == ["threads", "commit"]
    assert texts(page, ".ops del") == texts(page, ".ops ins") == ["ROPE"]


def test_locate_shows_culprits_and_error_by_layer(show):
    page = show(samples.located())
    assert texts(page, "#culprits b") == ["RMS_NORM on cpu (tensor norm-1, layer 1, shape 256 x 64)"]
    assert texts(page, ".heat th") == ["layer", "0", "1", "none", "RMS_NORM", "MUL_MAT"]
    assert texts(page, ".heat td.h4") == ["3,400"]
    assert texts(page, ".heat td.h0") == ["0.2"] * 3


def test_the_ladder_draws_only_sound_rungs(show):
    page = show(samples.real("ladder"))
    assert texts(page, "#ladder .label") == ["Q4_0", "Q8_0", "F16 (reference)"]
    dots = [dot.bounding_box() for dot in page.locator("#ladder circle").all()]
    assert dots[0]["x"] < dots[1]["x"] < dots[2]["x"] and dots[0]["y"] < dots[1]["y"] < dots[2]["y"]
    page = show(samples.broken_ladder())
    assert texts(page, "#ladder .label") == ["Q8_0", "F16 (reference)"]
    assert texts(page, "#ladder p.bad") == ["Q4_0: collapsed"]


def test_a_score_has_no_verdict(show):
    result = samples.real("score")
    page = show(result)
    assert page.inner_text("h1").startswith(f"perplexity {result.cases[0].ppl:.4f}")
    assert page.get_by_role("img", name="Perplexity by chunk").is_visible()


def test_a_merged_result_names_each_engine(show):
    page = show(samples.merged())
    assert page.locator(".engines").count() == 2
    assert texts(page, ".engines .differs th") == ["commit", "platform"]


@pytest.mark.parametrize(
    ("make", "places"),
    [
        (
            samples.hostile,
            (
                "header bdi",
                "#notes li",
                ".case b",
                "nav a",
                ".evidence li",
                ".next code",
                "pre span",
                "mark",
                ".sides td",
                ".heat code",
            ),
        ),
        (samples.hostile_ladder, ("#ladder td", "svg .label")),
    ],
)
def test_outside_text_stays_text(show, make, places):
    page = show(make())
    assert not page.locator("script, img, [onclick], [src], a:not([href^='#case-'])").count()
    assert page.title().startswith("pplreg ")
    for selector in places:
        assert SHOWN in texts(page, selector), selector


def test_the_page_follows_the_colour_scheme_and_a_narrow_screen(show):
    page, brightness = show(samples.mixed()), {}
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        brightness[scheme] = page.evaluate(r"+getComputedStyle(document.body).backgroundColor.match(/\d+/)")
    assert brightness["dark"] < 64 and brightness["light"] > 192
    usual = page.viewport_size
    page.set_viewport_size({"width": 400, "height": 800})
    width = page.evaluate("document.documentElement.scrollWidth")
    page.set_viewport_size(usual)
    assert width <= 400


def test_the_page_stays_small():
    assert len(html.render(samples.with_cases(*[samples.identical()] * 100))) < 210_000
    assert len(html.render(samples.with_cases(*[samples.regressed()] * 100))) < 700_000
    assert len(html.render(samples.with_cases(samples.regressed(repeats=150)))) < 30_000
