"""The report in headless Chromium, found on the PATH or through LFP_CHROMIUM."""

import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from lfp_lightning.report import Run, write_report
from tests.report.records import STEPS, all_records, lfp_record, output_at, plugin_record, spectrum_record

MARKUP = '<b>$x$</b></script><img src="missing.png"> & "%{y}"'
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
def opened(browser, runs):
    """The report's page. On leaving, it must have logged no problem and asked for nothing but itself."""
    address = write_report(runs, "report.html").resolve().as_uri()
    page = browser.new_page(viewport={"width": 1280, "height": 2400}, offline=True)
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
    box = figure.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 20, box["y"] + 40)
    page.mouse.down()
    page.mouse.move(box["x"] + 200, box["y"] + 150, steps=4)
    page.mouse.up()
    return figure


def test_the_slider_moves_the_fit_the_spectra_and_the_prediction_together(browser):
    with opened(browser, Run("run", all_records())) as page:
        assert page.locator(".plot .cartesianlayer").count() == page.locator("figure.chart").count() == 15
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
        assert tools == ["Download plot", "Zoom", "Pan", "Autoscale", "Reset axes"]


def test_a_comparison_keeps_markup_as_text_and_each_chart_at_its_own_step(browser):
    plugin = plugin_record([0, 10], name=MARKUP)
    plugin.context["notes"] = [MARKUP]
    runs = [
        Run(MARKUP, [spectrum_record([0, 10, 1000]), lfp_record([50, 1000]), plugin], config=MARKUP),
        Run("plain", [spectrum_record([0, 20])]),
    ]
    with opened(browser, runs) as page:
        page.get_by_text(f"Charts of {MARKUP}").click()
        page.locator("[data-key=fit] .cartesianlayer").wait_for()
        assert page.locator("main b, main img").count() == 0
        assert page.locator("figure.chart .legendtext").first.text_content() == MARKUP
        assert page.locator(".note").inner_text().endswith(MARKUP)
        page.locator("[data-key=fit]").first.scroll_into_view_if_needed()
        page.locator("#slider").fill("2")
        assert page.locator("#position").inner_text() == "step 20"
        assert page.locator("[data-key=fit] .at").first.inner_text() == "at step 10"
        assert page.locator("[data-key=prediction] .at").inner_text() == "not yet read"
