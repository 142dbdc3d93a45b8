"""The choice of torch kernels under which higher derivatives exist."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lfp_lightning.core.internals import DISPATCH_MODE, RECOMPUTE

# Users import `checkpoint` by name, so what it calls is replaced. That has had two names.
_RECOMPUTERS = [name for name in vars(torch.utils.checkpoint) if name.startswith(RECOMPUTE.name)]


def _call_directly(function: Callable, preserve_rng_state: bool, *args: object) -> object:
    return function(*args)


def _keep_activations(*args: object, **kwargs: object) -> Iterator[None]:
    yield


@contextmanager
def differentiable(model: nn.Module | None = None) -> Iterator[None]:
    """A context whose kernels have forward-mode and second derivatives.

    The fused attention and recurrent kernels have neither, and activation checkpointing would recompute without them.
    Compiled code is kept out too: one derivative through it would turn its compilation off for good.

    Args:
        model: What will be differentiated. Turning off the recurrent kernels slows convolutions, so that is skipped
            for a model with no recurrent layer.
    """
    settings: list[tuple[object, str, object]] = [
        (torch.utils.checkpoint, "CheckpointFunction", SimpleNamespace(apply=_call_directly)),
        *((torch.utils.checkpoint, name, _keep_activations) for name in _RECOMPUTERS),
    ]
    if model is None or any(isinstance(module, nn.RNNBase) for module in model.modules()):
        settings += [(torch.backends.mkldnn, "enabled", False), (torch.backends.cudnn, "enabled", False)]
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for owner, name, value in settings:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def around_kernels(call: Callable[..., object]) -> AbstractContextManager:
    """A context in which ``call(kernel, *args, **kwargs)`` runs in the place of each of torch's kernels."""

    class Mode(DISPATCH_MODE.of()):  # type: ignore[misc]
        def __torch_dispatch__(
            self, kernel: Callable, _: object, args: tuple = (), kwargs: dict | None = None
        ) -> object:
            return call(kernel, *args, **kwargs or {})

    return Mode()
