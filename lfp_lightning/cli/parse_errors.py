"""jsonargparse's errors, cut down to their cause."""

import re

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
