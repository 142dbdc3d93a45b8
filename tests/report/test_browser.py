"""The report in headless Chromium, found on the PATH or through LFP_CHROMIUM."""

import base64
import io
import math
import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from lfp_lightning.report import Run, write_report
from tests.report.records import (
    HELD_OUT,
    PHOTOGRAPH,
    STEPS,
    all_records,
    image_records,
    lfp_record,
    output_at,
    plugin_record,
    spectrum_record,
)

MARKUP = '<b>$x$</b></script><img src="missing.png"> & "%{y}"'
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
QUIET = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync"
)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    names = ("chromium", "chromium-browser", "google-chrome")
    executable = os.environ.get("LFP_CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    if executable is None:
        pytest.skip("needs Chromium on the PATH, or its path in LFP_CHROMIUM")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable, args=QUIET.split())


@contextmanager
def opened(browser, runs, **device):
    """The report's page. On leaving, it must have logged no problem and asked for nothing but itself."""
    address = write_report(runs, "report.html").resolve().as_uri()
    page = browser.new_page(**{"viewport": {"width": 1280, "height": 2400}, **device}, offline=True)
    page.set_default_timeout(180_000)  # The other test workers may hold every core.
    problems, requests = [], []
    page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address)
    yield page
    page.close()
    assert problems == []
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [address]


def curve(figure, name):
    """The values that Plotly drew."""
    script = "(plot, name) => Array.from(plot._fullData.find(trace => trace.name === name).y)"
    return figure.locator(".plot").evaluate(script, name)


def x_range(figure):
    return figure.locator(".plot").evaluate("plot => plot._fullLayout.xaxis.range")


def zoom_in(page, figure):
    figure.scroll_into_view_if_needed()
    box = figure.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 20, box["y"] + 40)
    page.mouse.down()
    page.mouse.move(box["x"] + 200, box["y"] + 150, steps=4)
    page.mouse.up()
    return figure


def test_the_slider_moves_the_fit_the_spectra_and_the_prediction_together(browser):
    with opened(browser, Run("run", all_records())) as page:
        assert page.locator(".plot .cartesianlayer").count() == page.locator("figure.chart").count() == 16
        fit, spectra, prediction = (page.locator(f"[data-key={key}]").first for key in ("fit", "spectra", "prediction"))
        whole, zoomed = x_range(spectra), x_range(zoom_in(page, spectra))
        assert zoomed[1] < whole[1]
        for step in (100, 0):
            page.locator("#slider").fill(str(STEPS.index(step)))
            assert page.locator("#position").inner_text().startswith(f"step {step}")
            np.testing.assert_allclose(curve(fit, "Network"), output_at(step, (12, 520)), atol=1e-6)
            np.testing.assert_allclose(curve(prediction, "LFP prediction"), output_at(step, (12, 520)), atol=1e-6)
            assert curve(spectra, "Network")[4] == pytest.approx((1 - np.exp(-step / 520)) / 2, abs=1e-6)
        assert x_range(spectra) == zoomed
        page.get_by_role("button", name="Play").click()
        page.locator("#position", has_not_text="step 0").wait_for()
        tools = fit.locator(".modebar-btn").evaluate_all("buttons => buttons.map(button => button.dataset.title)")
        assert tools == ["Download plot", "Zoom", "Pan", "Reset axes"]


def test_a_comparison_keeps_markup_as_text_and_each_chart_at_its_own_step(browser):
    plugin = plugin_record([0, 10], name=MARKUP)
    plugin.context["notes"] = [MARKUP]
    runs = [
        Run(MARKUP, [spectrum_record([0, 10, 1000]), lfp_record([50, 1000]), plugin], config=MARKUP),
        Run("plain", [spectrum_record([0, 20])]),
    ]
    with opened(browser, runs) as page:
        page.get_by_text(f"Findings and charts of {MARKUP}").click()
        page.locator("[data-key=fit] .cartesianlayer").wait_for()
        assert page.locator("main b, main img").count() == 0
        assert page.locator("figure.chart .legend button").first.text_content() == MARKUP
        assert page.locator(".note").inner_text().endswith(MARKUP)
        assert MARKUP in page.locator("[data-key=error_heatmap] h4").first.inner_text()
        page.locator("[data-key=fit]").first.scroll_into_view_if_needed()
        page.locator("#slider").fill("2")
        assert page.locator("#position").inner_text() == "step 20"
        assert page.locator("[data-key=fit] .at").first.inner_text() == "at step 10"
        assert page.locator("[data-key=prediction] .at").inner_text() == "not yet read"


def tick_labels(figure, side):
    return figure.locator(f".{side}tick text").all_text_contents()


def hover_text(page, figure, x, y):
    """What appears over a point, given in the coordinates of the axes."""
    figure.scroll_into_view_if_needed()
    script = "(plot, [x, y]) => [plot._fullLayout.xaxis.d2p(x), plot._fullLayout.yaxis.d2p(y)]"
    across, down = figure.locator(".plot").evaluate(script, [x, y])
    box = figure.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + across, box["y"] + down, steps=2)
    figure.locator(".hovertext").wait_for()
    return figure.locator(".hovertext .line").all_text_contents()


def test_a_zoom_keeps_true_numbers_on_the_axes_and_hover_gives_units(browser):
    with opened(browser, Run("run", [spectrum_record()])) as page:
        errors, heatmap = (page.locator(f"[data-key={key}]") for key in ("peak_errors", "error_heatmap"))
        error = 100 * math.exp(-100 / 520)
        at_100 = 0.4 + 2  # The axis has 0.4 between steps 0 and 1, and then counts decades.
        assert hover_text(page, errors, at_100, error)[1:] == [f"Relative error: {error:.4g}%", "Step 100"]
        cell = hover_text(page, heatmap, at_100, 1)
        assert cell == [f"Relative error: {error:.3g}%", "Frequency: 5 radians per input unit", "Step 100"]

        whole = tick_labels(errors, "x")
        between_two_ticks = {"xaxis.range": [at_100 + 0.1, at_100 + 0.5], "yaxis.range": [1.6, 1.9]}
        errors.locator(".plot").evaluate("(plot, ranges) => Plotly.relayout(plot, ranges)", between_two_ticks)
        errors.locator(".xtick text", has_text="200").wait_for()
        assert tick_labels(errors, "x") == ["150", "200", "250", "300"]
        positions = errors.locator(".plot").evaluate("plot => plot._fullLayout.xaxis.tickvals")
        np.testing.assert_allclose(positions, 0.4 + np.log10([150, 200, 250, 300]))
        assert {"50", "60", "70"} <= set(tick_labels(errors, "y"))
        errors.locator("[data-title='Reset axes']").dispatch_event("click")
        errors.locator(".xtick text", has_text="1,000").wait_for()
        assert tick_labels(errors, "x") == whole
        assert len(tick_labels(zoom_in(page, errors), "x")) > 1
        assert tick_labels(errors, "x") != whole
        errors.locator(".nsewdrag").dblclick(force=True, delay=50)
        errors.locator(".xtick text", has_text="1,000").wait_for(timeout=20_000)


def test_the_page_follows_the_readers_theme_and_the_legend_hides_a_curve(browser):
    def brightness(locator, style):
        return np.mean(locator.evaluate(f"part => getComputedStyle(part).{style}.match(/\\d+/g).map(Number)")[:3])

    with opened(browser, Run("run", [spectrum_record()]), color_scheme="dark") as page:
        fit = page.locator("[data-key=fit]")
        target, numbers = fit.locator(".js-line").last, fit.locator(".xtick text").first
        assert brightness(page.locator("body"), "backgroundColor") < 50
        assert brightness(fit.locator(".main-svg").first, "backgroundColor") < 50
        assert min(brightness(target, "stroke"), brightness(numbers, "fill")) > 200
        page.emulate_media(color_scheme="light")
        page.wait_for_function("() => document.querySelector('.plot').layout.paper_bgcolor === '#fff'")
        assert max(brightness(target, "stroke"), brightness(numbers, "fill")) < 50
        fit.get_by_role("button", name="Target").click()
        assert fit.locator(".js-line").count() == 1


def test_on_a_phone_three_runs_fit_the_screen_and_a_swipe_on_a_chart_scrolls(browser):
    diverged = spectrum_record([0, 10])
    diverged.failures = [{"step": 20, "epoch": 0, "error": "FloatingPointError: the outputs hold NaN"}]
    runs = [
        Run("synthetic-2026-01-01-120000", [spectrum_record(), lfp_record()]),
        Run("synthetic-2026-01-01-120500", [spectrum_record(STEPS[:9])], unfinished="This run was interrupted."),
        Run("synthetic-2026-01-01-121000", [diverged], metrics={"train/loss": math.nan}),
    ]
    with opened(browser, runs, **PHONE) as page:
        assert page.locator(".verdict p").first.inner_text().startswith(f"{runs[0].name} is the better run")
        assert "interrupted" in page.locator(".notice").first.inner_text()
        assert page.locator(".opening dd").all_inner_texts()[-2] == "Training diverged by step 20."
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.locator(".scroll").evaluate("table => table.scrollWidth <= table.clientWidth")
        assert page.locator(".modebar-btn").count() == 0

        plot = page.locator(".plot").first
        plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
        before, whole = page.evaluate("scrollY"), x_range(page.locator("figure.chart").first)
        finger = page.context.new_cdp_session(page)
        for kind, y in [("touchStart", 480), *(("touchMove", y) for y in range(460, 300, -20)), ("touchEnd", None)]:
            finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200, "y": y}] if y else []})
        page.wait_for_function("before => scrollY > before + 100", arg=before, timeout=20_000)
        assert x_range(page.locator("figure.chart").first) == whole


def test_the_slider_moves_the_image_and_its_residuals(browser):
    with opened(browser, Run("run", image_records()), **PHONE) as page:
        page.locator("#slider").fill("1")
        assert page.locator("[data-key=scene] .at").inner_text() == "at step 10"
        source = page.get_by_alt_text("Network").get_attribute("src").split(",")[1]
        pixels = np.array(Image.open(io.BytesIO(base64.b64decode(source))))[..., :3]
        np.testing.assert_allclose(pixels, 255 * (PHOTOGRAPH / 10 + 0.1 * HELD_OUT), atol=0.51)
        assert page.get_by_alt_text("Residual, held-out pixels").is_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 390
