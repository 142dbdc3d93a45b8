"""Leaving a run the memory that it needs: letting go after a failure, and trying whether a step still fits."""

import gc
import sys
import traceback

import torch
from torch import nn

from lfp_lightning.core.calling import device_of
from lfp_lightning.core.errors import is_out_of_memory
from lfp_lightning.observing.modes import Mode
from lfp_lightning.observing.replaying import run_step, stepping

MOST_PIECES = 4  # into which a batch is cut, before a reading is given up
_OPTIMIZER_COPIES = 3  # of the weights: Adam's two moments, and one to work in


def free(error: BaseException | None) -> None:
    """Let go of the tensors that an error's frames hold, and of those in cycles."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
    gc.collect()


def is_limited(device: torch.device) -> bool:
    """Whether too much memory is refused with an error. Otherwise the system swaps, or kills without warning."""
    if device.type != "cpu" or sys.platform == "win32":
        return device.type != "cpu"
    import resource

    return any(resource.getrlimit(kind)[0] >= 0 for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))


def try_a_step(model: nn.Module, batch: object, mode: Mode, *, has_stepped: bool) -> None:
    """Raise only if a forward and backward pass do not fit, beside what the optimizer has yet to make."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    size = sum(weight.nbytes for weight in weights) * (0 if has_stepped else _OPTIMIZER_COPIES)

    def both_passes() -> None:
        if (loss := run_step(model, batch)) is not None:
            # The next real step begins by dropping the present gradients, so these need no room of their own.
            torch.autograd.grad(loss, [w for w in weights if w.grad is None] or weights[:1], allow_unused=True)

    try:
        with mode.applied(model), stepping(model, None, 0):
            _ballast = torch.empty(size, dtype=torch.uint8, device=device_of(model))
            both_passes()
            # The host's allocator cannot close its gaps, so a step that only just fits may not fit the next time.
            if device_of(model).type == "cpu":
                _spare_graph = run_step(model, batch)
                both_passes()
    except Exception as error:
        if is_out_of_memory(error):
            raise
