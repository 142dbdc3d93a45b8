"""Numbers written with a decimal point or comma, and with or without thousands separators."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from lfp_lightning.data.tables.cells import CellError

_SPACERS = "'’ \xa0\u202f"
_SEPARATORS = {".": "," + _SPACERS, ",": "." + _SPACERS}
_GROUPED = {
    mark: re.compile(rf"[-+−]?[1-9]\d{{0,2}}([{others}]\d{{3}})+([{mark}]\d*)?") for mark, others in _SEPARATORS.items()
}
_PLAIN = {mark: re.compile(rf"[-+−]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?") for mark in _SEPARATORS}
TWO_WAYS = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that most of the cells which can be read only one way are written with; None if there are none."""
    votes = 0
    for cell in cells:
        point, comma = (bool(_PLAIN[mark].fullmatch(cell) or _GROUPED[mark].fullmatch(cell)) for mark in ".,")
        votes += point - comma
    return None if not votes else "." if votes > 0 else ","


def choose_mark(text: pd.Series, elsewhere: str | None, *, point_is_usual: bool) -> str:
    """A column's decimal mark: the one that its own numbers show, or else the one ``elsewhere`` in the file.

    Raises:
        CellError: If a number such as 1.000 may be either 1 or 1000.
    """
    if own := decimal_mark(text.unique()):
        return own
    unsure = text[text.str.fullmatch(TWO_WAYS.pattern)]
    if unsure.empty:
        return "."
    cell = unsure.iloc[0]
    mark = elsewhere or ("." if point_is_usual and "." in cell else None)
    # No program writes 750 beside 1.000 for 1: it would write 750.000, or 1.
    mixed = text.str.fullmatch(r"[-+−]?[1-9]\d{0,2}").any() and (not elsewhere or unsure.str.endswith("0").any())
    if mark is None or (mark in cell and mixed):
        own, other = (".", ",") if "." in cell else (",", ".")
        raise CellError(
            unsure.index[0],
            f"which is {cell.replace(own, '')} if {own!r} separates thousands. Pass decimal={other!r} if it does, and "
            f"decimal={own!r} if it is the decimal mark.",
        )
    return mark


def to_numbers(text: pd.Series, mark: str) -> np.ndarray:
    """The cells as floats, with NaN for any that is no number under this decimal mark."""
    grouped = text.str.fullmatch(_GROUPED[mark].pattern)
    text = text.mask(grouped, text.str.translate(str.maketrans("", "", _SEPARATORS[mark])))
    marks = {"−": "-", **({",": ".", ".": "?"} if mark == "," else {})}
    text = text.str.lower().replace({"true": "1", "false": "0"}).str.translate(str.maketrans(marks))
    return pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)
