"""The kinds of error that we raise on purpose. Anything else is a bug, ours or a model's."""

import re

# The last is oneDNN's, when it has no room for a convolution's code.
_NO_MEMORY = re.compile("can't allocate memory|not enough memory|bad_alloc|out of memory|could not create a primitive$")


class UsageError(ValueError):
    """The user's mistake: an argument or a file is wrong. It is raised before training, and names a remedy."""


class NotApplicableError(ValueError):
    """Nothing is wrong, but a method does not apply to this model or run. A diagnostic warns once and stands down."""


class DivergedError(FloatingPointError):
    """A run of ``train`` or ``lfp fit`` reached NaN or infinity and was stopped. No callback raises this."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an allocation failed, in this error or one that caused it. On the CPU only the text says so."""
    if error is None:
        return False
    is_allocation = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    is_told = isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
    return is_allocation or is_told or is_out_of_memory(error.__cause__)
