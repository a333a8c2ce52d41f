"""The pages as text, and in a real browser."""

import re
import shutil

import pytest

import planner
from planner.plan.store import save_plan
from planner.report.html.charts import GRID, strip_path
from planner.report.html.explain_page import explain_page, shown_ranks
from planner.workflows.explain.explain import explain
from planner.workflows.planning.replan import Replanner

HOSTILE = "</title><script>document.title='ran'</script><img src=x>"
JOBS = {
    "1": ("gpt2", {"devices": 1, "model.name": HOSTILE}),
    "64": ("llama-3.1-70b", {"nodes": 8, "tokens": "2T", "price_per_device_hour": 2}),
    "16384": (
        "llama-3.1-405b",
        {"nodes": 2048, "seq_len": 8192, "global_batch": 2048, "tokens": "15T", "price_per_device_hour": 2},
    ),
}
SECTIONS = ["plan", "time", "what-if", "timeline", "memory", "layers", "fabric", "candidates"]
# Text that leaves its card, or that a scrolling box hides to the left.
SPILLED = """() => [...document.querySelectorAll('section text, section span, .tile b')].filter(each => {
    const box = each.getBoundingClientRect(), scroll = each.closest('.scroll');
    const card = (scroll || each.closest('section, .tile')).getBoundingClientRect();
    return box.width && (box.left < card.left - 1 || (!scroll && box.right > card.right + 1));
}).map(each => each.textContent)"""
CUT_OR_COLLIDING = """() => {
    const tables = [...document.querySelectorAll('table')];
    const cut = tables.filter(each => each.scrollWidth > each.parentNode.clientWidth + 1);
    const ticks = [...document.querySelectorAll('.tick')].filter(each => each.getBoundingClientRect().width);
    const colliding = ticks.filter((each, index) => index && each.parentNode == ticks[index - 1].parentNode
        && each.getBoundingClientRect().left < ticks[index - 1].getBoundingClientRect().right);
    return [...cut, ...colliding].map(each => each.textContent.slice(0, 40));
}"""


def page_of(plan):
    return explain_page(explain(plan, lambda share: None))


def test_names_stay_text_and_nothing_is_fetched():
    page = page_of(planner.estimate("gpt2", "dgx-h100", target="deepspeed", devices=2, **{"model.name": HOSTILE}))
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script|<img|<link|href=|url\(|@import|https?:", page)
    assert set(SECTIONS) <= set(re.findall(r'<section id="(.+?)"', page))


def test_a_plain_plan_says_that_it_fits_and_has_no_empty_chart():
    plan = planner.estimate("gpt2", "dgx-h100", target="accelerate", devices=1, tokens="2B", price_per_device_hour=3)
    page = explain_page(explain(plan, lambda share: None, survey=False))
    assert "It fits, with" in page and "none is recomputed" in page
    assert "for 2B tokens at 3 a device-hour" in page


def test_a_fit_inside_the_margin_is_the_first_thing_said():
    plan = planner.estimate("gpt2", "dgx-h100", target="accelerate", devices=1, memory_margin=0.99)
    page = explain_page(explain(plan, lambda share: None, survey=False))
    assert page.index("only inside the margin") < page.index('class="tiles"')


def test_each_length_has_its_own_cheapest_size(cli, tmp_path):
    over = ("--over", "devices=1,2", "--over", "seq_len=256,512", "--tokens", "1B", "--deadline", "7d")
    cli("sweep", "gpt2", "--cluster", "dgx-h100", "--target", "accelerate", *over, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count("Cheapest within 7 days") == page.count('<tr class="marked">') == 2
    assert "gpt2 on dgx-h100" in page


def test_a_strip_joins_what_it_cannot_draw_apart():
    assert strip_path([(0.5, 1), (0, 0.25)], 7) == f"M0 7H{GRID // 4}M{GRID // 2} 7H{GRID}"
    assert strip_path([(index / 10**5, (index + 0.5) / 10**5) for index in range(10**5)], 7).count("M") == 1


def test_a_sample_of_stages_keeps_the_ends_and_those_that_matter():
    ranks = shown_ranks(126, {3, 77})
    assert {0, 3, 77, 125} <= set(ranks)
    assert len(ranks) <= 16


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"pp": 16, "virtual_stages": 9}, {"pp": 1024}])
def test_the_largest_pages_stay_small(layout, monkeypatch):
    """With every layer's strategy unlike the last. Searching is left out: it adds a bounded number of marks."""
    monkeypatch.setattr(Replanner, "plan", lambda self, inputs: plan)
    keys = {"nodes": 2048, "global_batch": 32768, "target": "megatron", "model.num_hidden_layers": 9998}
    plan = planner.estimate("llama-3.1-8b", "dgx-h100", layout={"tp": 2, "cp": 2, "zero": 1, **layout}, **keys)
    explained = explain(plan, lambda share: None, survey=False)
    for stage in explained.plan.stages:
        odd = {"recompute": "full", "reshard": True, "offload": True}
        stage.layers[::2] = [layer.model_copy(update=odd) for layer in stage.layers[::2]]
    assert len(explain_page(explained).encode()) < 2_000_000


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("needs Chromium")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def checked_tab(browser, path):
    """Opens the page offline, in both schemes and at a desk's and a phone's width."""
    tab, requests, complaints = browser.new_context(offline=True).new_page(), [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: complaints.append(message.text))
    tab.goto(path.as_uri())
    for scheme, width in (("dark", 320), ("dark", 390), ("light", 1200)):
        tab.emulate_media(color_scheme=scheme)
        tab.set_viewport_size({"width": width, "height": 800})
        colours = tab.evaluate(
            "[getComputedStyle(document.body).color, getComputedStyle(document.body).backgroundColor]"
        )
        ink, paper = (sum(map(int, re.findall(r"\d+", colour))) for colour in colours)
        assert (ink - paper if scheme == "dark" else paper - ink) > 500
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        assert tab.evaluate(SPILLED) == tab.evaluate(CUT_OR_COLLIDING) == []
    assert (requests, complaints) == ([path.as_uri()], [])
    assert tab.locator("script, img").count() == 0
    return tab


@pytest.mark.slow
@pytest.mark.parametrize("devices", JOBS)
def test_the_explanation_in_a_browser(browser, cli, tmp_path, devices):
    model, keys = JOBS[devices]
    save_plan(plan := planner.recommend(model, "dgx-h100", target="megatron", **keys), tmp_path / "plan.json")
    path = tmp_path / "page.html"
    assert cli("explain", tmp_path / "plan.json", "--html", path).status == 0
    assert path.stat().st_size < 2_000_000
    tab = checked_tab(browser, path)
    assert tab.title() == tab.inner_text("h1")
    assert tab.title().startswith(f"{plan.model.name} on {int(devices):,} ×")
    assert tab.locator("#timeline path.backward").count() == min(16, plan.layout.pp)
    assert tab.locator("#fabric").count() == (devices != "1")
    track, *parts = (each.bounding_box()["width"] for each in tab.locator("#memory svg").first.locator("rect").all())
    assert sum(parts) / track == pytest.approx(plan.stages[0].peak_memory_gib / plan.stages[0].capacity_gib, abs=0.005)


@pytest.mark.slow
def test_the_sweep_in_a_browser(browser, cli, tmp_path):
    over = ("--over", "cluster=dgx-a100,dgx-h100", "--over", "devices=1,4,12,16", "--tokens", "1T", "--deadline", "9d")
    path = tmp_path / "page.html"
    assert cli("sweep", "gpt2", "--target", "deepspeed", *over, "--html", path).status == 0
    chart = checked_tab(browser, path).locator("svg").first
    assert (chart.locator("circle").count(), chart.locator(".cross").count()) == (6, 2)


@pytest.mark.slow
def test_the_explanation_in_firefox_at_a_phones_width(tmp_path):
    marionette = pytest.importorskip("marionette_driver.marionette")
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("needs Firefox")
    plan = planner.estimate("llama-3.1-8b", "dgx-h100", target="megatron", layout={"tp": 2, "pp": 2, "zero": 1})
    (tmp_path / "page.html").write_text(explain_page(explain(plan, lambda share: None, survey=False)), encoding="utf-8")
    (frame := tmp_path / "phone.html").write_text('<iframe src="page.html" width="320" height="800"></iframe>')
    firefox = marionette.Marionette(bin=program, headless=True, gecko_log=str(tmp_path / "gecko.log"))
    try:
        firefox.start_session()
        firefox.navigate(frame.as_uri())
        firefox.switch_to_frame(0)
        assert firefox.execute_script("return document.querySelectorAll('table').length") >= 2
        assert firefox.execute_script("return document.documentElement.scrollWidth") <= 320
        assert [firefox.execute_script(f"return ({check})()") for check in (SPILLED, CUT_OR_COLLIDING)] == [[], []]
    finally:
        firefox.quit(in_app=False)
