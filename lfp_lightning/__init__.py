"""Diagnostics that show what a network learns, in which order, and why it generalises.

Nothing is imported here, so that ``lfp --help`` does not wait for torch. Import from the subpackages.
``lfp_lightning.observe`` is fetched on first use.
"""

TYPE_CHECKING = False  # without importing `typing`, which takes longer than the rest of this package's start
if TYPE_CHECKING:
    from lfp_lightning.observing.declaring import observe as observe

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    if name != "observe":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lfp_lightning.observing.declaring import observe

    globals()[name] = observe
    return observe
