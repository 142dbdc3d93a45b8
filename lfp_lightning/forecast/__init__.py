"""What training will do, worked out before it starts."""

from lfp_lightning.forecast.pilot_result import PilotForecast
from lfp_lightning.forecast.planning import forecast
from lfp_lightning.forecast.result import Forecast

__all__ = ["Forecast", "PilotForecast", "forecast"]
