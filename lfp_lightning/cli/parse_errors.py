"""jsonargparse's errors, cut down to their cause."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from lfp_lightning.core.errors import UsageError

# It reports every branch of every union that it tried, and most of those are beside the point.
_NOISE = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Given value|Expected a <class 'NoneType'>|Expected a path but"
)


def one_line(error: Exception) -> str:
    """The key that is wrong, what was expected of it, and the value given.

    >>> one_line(ValueError('Parser key "lr":\\n  Errors:\\n    - Expected a <class \\'float\\'>\\n  Given value: abc'))
    'Parser key "lr": Expected a float (given: abc)'
    """
    lines = [line.strip().removeprefix("- ") for line in str(error).splitlines()]
    causes = " ".join(dict.fromkeys(line for line in lines if line and not _NOISE.match(line)))
    given = [line.removeprefix("Given value: ") for line in lines if line.startswith("Given value: ")]
    text = re.sub(r"<class '([\w.]+)'>", r"\1", causes)
    return f"{text} (given: {given[0]})" if given and not given[0].startswith(("Namespace", "NestedArg")) else text


@contextmanager
def constructor_errors() -> Iterator[None]:
    """Raise what a class's constructor raised, in place of the parser's account of every type that it tried."""
    try:
        yield
    except ValueError as wrapped:
        error: BaseException = wrapped
        while error.__cause__ is not None and _raised_by_parser(error):
            error = error.__cause__
        if _raised_by_parser(error):  # Older releases chain the failure of another type, and keep only this one's text.
            raise UsageError(one_line(wrapped)) from wrapped
        raise error from error.__cause__


def _raised_by_parser(error: BaseException) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals["__name__"].startswith("jsonargparse.")
