import io
import math

import numpy as np
import pytest
import torch

from lfp_lightning.report import Run, figures, save_figures, scenes, write_report
from tests.report.records import HELD_OUT, PHOTOGRAPH, image_records, scene_record


def test_training_and_held_out_pixels_make_one_image_and_two_residuals():
    (chart,) = scenes.charts(image_records())
    target, network, trained, held_out = chart.panels
    np.testing.assert_allclose(target.pixels()[..., :3], 255 * PHOTOGRAPH, atol=0.51)
    np.testing.assert_allclose(network.at(10)[0], PHOTOGRAPH / 10 + 0.1 * HELD_OUT, atol=1e-6)
    assert (trained.title, held_out.title) == ("Residual, training pixels", "Residual, held-out pixels")
    np.testing.assert_allclose(held_out.at()[0], np.where(HELD_OUT[..., 0], 0.1, np.nan), atol=1e-6)
    np.testing.assert_allclose(trained.at()[0], np.where(HELD_OUT[..., 0], np.nan, 0), atol=1e-6)
    assert trained.at()[1:] == held_out.at()[1:] == pytest.approx((0, 0.1), abs=1e-6)
    np.testing.assert_equal(held_out.pixels()[..., 3] > 0, HELD_OUT[..., 0].numpy())


def test_two_different_examples_are_not_mixed():
    records = [scene_record(s, s, "image", PHOTOGRAPH, lambda step: PHOTOGRAPH) for s in ("train", "val")]
    titles = [[panel.title for panel in chart.panels[2:]] for chart in scenes.charts(records)]
    assert titles == [["Residual, training pixels"], ["Residual, held-out pixels"]]


@pytest.mark.parametrize("kind", ["field", "points"])
def test_a_field_has_its_first_input_across_and_its_second_up(kind):
    x = torch.cartesian_prod(torch.linspace(0, 1, 9), torch.linspace(0, 2, 5))
    values = x[:, 0] + 10 * x[:, 1]
    values, where = (values.view(9, 5), {"extent": ((0, 1), (0, 2))}) if kind == "field" else (values, {"x": x})
    (chart,) = scenes.charts([scene_record("s", "train", kind, values, lambda step: values + 1, axes="xt", **where)])
    assert chart.panels[0].at()[0][[[0], [-1]], [0, -1]].tolist() == [[20, 21], [0, 1]]
    assert "Across: x, 0 to 1. Up: t, 0 to 2." in chart.caption
    np.testing.assert_allclose(chart.panels[-1].at()[0], 1)


def test_a_curve_tells_training_from_held_out_points():
    records = [
        scene_record(source, source, "curve", x.sin(), lambda step, x=x: step * x, x=x, axes=("x",))
        for source, x in (("val", torch.tensor([1.0, 3.0])), ("train", torch.tensor([0.0, 2.0, 4.0])))
    ]
    (chart,) = scenes.charts(records)
    network, trained, held_out = chart.series
    np.testing.assert_equal(network.at(10), (np.arange(5), 10 * np.arange(5)))
    assert (trained.label, trained.at()[0].tolist()) == ("Target, training points", [0, 2, 4])
    assert (held_out.label, held_out.at()[0].tolist()) == ("Target, held-out points", [1, 3])
    assert trained.stroke != held_out.stroke


def test_a_series_follows_its_input():
    values = torch.arange(6.0)
    record = scene_record("s", "val", "series", values[4:], lambda step: values[4:], x=values[:2], inputs=values[:4])
    past, _, target = (line.get_xydata().tolist() for line in figures(record)["scene"].axes[0].lines)
    assert past + target == [[position - 3, position] for position in range(6)]


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e38])
def test_a_diverged_scene_is_still_drawn(value):
    record = scene_record("s", "train", "image", PHOTOGRAPH, lambda step: PHOTOGRAPH + (value if step else 0))
    figures(record)["scene"].savefig(io.BytesIO(), dpi=20)
    page = write_report(Run("run", [record]), "report.html").read_text(encoding="utf-8").split("</main>")[0]
    assert page.count("data:image/png") == 2 + 2 * 3  # the target and a colour bar, and two pictures a step


def test_the_merged_scene_is_saved_with_the_figures():
    assert [path.name for path in save_figures(Run("run", image_records()), "out", format="svg")] == ["scene.svg"]
