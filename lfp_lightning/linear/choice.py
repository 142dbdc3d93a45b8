"""The one rule for when the closed-form LFP kernel describes a network."""

from torch import Tensor, nn

from lfp_lightning.core.calling import Forward
from lfp_lightning.core.devices import in_float64
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.theory.kernel import Kernel

MIN_WIDTH = 256


def closed_form_kernel(
    model: nn.Module, x: Tensor, *, forward: Forward | None = None, rotation: bool = True, any_width: bool = False
) -> Kernel:
    """The kernel that ``model`` offers through ``lfp_kernel``, if it holds for its present weights and for ``x``.

    Args:
        model: Its ``lfp_kernel`` and ``check_initial_weights`` raise ValueError, with the reason, where it does not.
        x: Every input at which the kernel will be needed, (n, ...).
        forward: The user's own way of calling the model, if there is one.
        rotation: Whether the kernel includes the rotation of the weights.
        any_width: The user asked for the closed form by name, so a narrow network may have it too.

    Raises:
        NotApplicableError: With the assumption that fails.
    """
    if not callable(offer := getattr(model, "lfp_kernel", None)):
        raise NotApplicableError(f"{type(model).__name__} has no closed-form kernel; TwoLayerNet has.")
    if (width := getattr(model, "width", MIN_WIDTH)) < MIN_WIDTH and not any_width:
        raise NotApplicableError(f"The closed form is for infinite width, and {width} neurons are far from that.")
    if forward is not None:
        raise NotApplicableError("The closed form describes the network's own output, which forward= may change.")
    points = in_float64(x.reshape(len(x), -1))
    try:
        kernel: Kernel = offer(rotation)
        getattr(model, "check_initial_weights", lambda: None)()
        kernel.check_inputs(points)
        kernel.check_cost(points, points)
    except ValueError as error:
        raise NotApplicableError(str(error)) from error
    return kernel
