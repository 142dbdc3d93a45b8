"""Colours that mean the same in every figure, from the Okabe-Ito palette for colour-blind readers."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TARGET = "#000000"
NETWORK = "#D55E00"  # whatever is measured
PREDICTION = "#0072B2"  # whatever theory predicts
REFERENCE = "#999999"  # floors, thresholds, controls
# For series with no fixed meaning; none of them is one of the colours above.
SERIES = ("#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#882255", "#999933")
COLORMAP = "viridis"
GRID = "#E5E5E5"
ON_DARK = {TARGET: "#F2F2F2", PREDICTION: "#4C8DFF", "#882255": "#C2377F"}  # for those that a dark page would swallow


def new_figure(width: float = 6.4, height: float = 4.0) -> "Figure":
    """A figure outside pyplot, so that it needs no display and is freed like any object. Sizes are in inches."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")
