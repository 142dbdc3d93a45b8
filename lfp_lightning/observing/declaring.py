"""``lfp_lightning.observe``: the line with which a training step says what it compares."""

from typing import Literal, NamedTuple, get_args

from torch import Tensor

from lfp_lightning.core.errors import UsageError

Link = Literal["identity", "sigmoid", "softmax"]

OBSERVE_HINT = "Add lfp_lightning.observe(prediction, target, inputs=x) to the step, where it has no other effect."


class Declaration(NamedTuple):
    prediction: Tensor
    target: Tensor | float | None
    inputs: Tensor | None
    name: str | None
    mask: Tensor | None
    link: Link | None


# One list for each replay that is under way, and none in real training.
listeners: list[list[Declaration]] = []


def observe(
    prediction: Tensor,
    target: Tensor | float | None = None,
    *,
    inputs: Tensor | None = None,
    name: str | None = None,
    mask: Tensor | None = None,
    link: Link | None = None,
) -> None:
    """Tell the diagnostics what a training step compares. In real training this does nothing.

    It is needed only where they cannot see that themselves, as with a cross-entropy that is written by hand.

    Args:
        prediction: What the network makes, (n, ...). A classifier's classes lie along the last axis, or the second.
        target: What it should make: values in the same shape, or class labels. None stands for zero, as for a residual.
        inputs: The point that each row belongs to, (n, ...). By default the network's own input.
        name: The term's name in readings and in the report.
        mask: True where an element of ``target`` counts. By default wherever the loss depends on it.
        link: What turns the prediction into the target's scale: ``"identity"``, ``"sigmoid"`` or ``"softmax"``. By
            default the one that agrees with the loss's gradient.

    Raises:
        ValueError: During a reading, if the arguments do not fit each other.
    """
    if not listeners:
        return
    if not isinstance(prediction, Tensor) or prediction.ndim == 0:
        raise UsageError("observe() takes the prediction first, as a tensor with a row for each point, not the loss.")
    if link is not None and link not in get_args(Link):
        raise UsageError(f"observe()'s link must be one of {get_args(Link)}, not {link!r}.")
    if inputs is not None and len(inputs) != len(prediction):
        raise UsageError(f"observe() got {len(inputs)} inputs for {len(prediction)} predictions. Give one for each.")
    listeners[-1].append(Declaration(prediction, target, inputs, name, mask, link))
