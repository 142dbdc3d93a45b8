"""The conditions of a reading, which leave the run exactly as it was."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from lfp_lightning.core.calling import device_of
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.core.untouched import untouched
from lfp_lightning.watching.loop import Loop


@contextmanager
def guarded(loop: Loop, weights: Mapping[str, Tensor] | None = None, seed: int | None = 0) -> Iterator[None]:
    """Eval mode, no gradients, full precision, eager code and fixed seeds; an error is raised on every rank.

    ``weights`` are parameters and buffers, by name, that the model has for as long as this lasts. With no ``seed``,
    the random numbers are those that the run is about to draw.
    """
    model, device = loop.model, device_of(loop.model)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.compiler.set_stance("force_eager"),
        loop.ranks.together(),
        loop.lending(),
        untouched(model) as snapshot,
        borrowed_randomness(seed, device, snapshot.generators),
    ):
        for name, tensor in (*model.named_parameters(), *model.named_buffers()) if weights else ():
            if weights and name in weights and weights[name].shape == tensor.shape:
                tensor.detach().copy_(weights[name])
        loop.ranks.adopt_first_buffers(model)
        yield
