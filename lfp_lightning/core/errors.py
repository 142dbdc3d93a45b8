"""The kinds of error that we raise on purpose. Anything else is a bug, ours or a model's."""


class UsageError(ValueError):
    """The user's mistake: an argument or a file is wrong. It is raised before training, and names a remedy."""


class NotApplicableError(ValueError):
    """Nothing is wrong, but a method does not apply to this model or run. A diagnostic warns once and stands down."""


class DivergedError(FloatingPointError):
    """A run of ``train`` or ``lfp fit`` reached NaN or infinity and was stopped. No callback raises this."""
