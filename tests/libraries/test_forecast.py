"""LearningForecast inside each library, with no arguments."""

import pytest

from lfp_lightning.callbacks import LearningForecast
from tests.callbacks.harness import assert_readings_are_finite, assert_same_weights, steps_of
from tests.libraries.set_ups import SET_UPS


@pytest.mark.parametrize("name", SET_UPS)
def test_it_forecasts_from_the_kernel_and_the_run_is_unchanged(name):
    model = SET_UPS[name]([forecast := LearningForecast(strict=True)])
    assert_same_weights(model, SET_UPS[name]())
    assert (steps_of(forecast), forecast.failures) == ([0, 6], [])
    assert_readings_are_finite(forecast)
    last = forecast.history[-1]
    assert (last["method"], last.get("reason")) == ("kernel", None)
    assert last["loss_forecast"].isfinite().all() and last["loss_forecast"][-1] < last["loss"]
    assert last["forecast"][:, last["band_error"].isfinite()].isfinite().all()
