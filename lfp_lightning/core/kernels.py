"""The choice of torch kernels under which higher derivatives exist."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def differentiable(model: nn.Module | None = None) -> Iterator[None]:
    """Choose kernels that have forward-mode and second derivatives, and keep compiled code out of it.

    The fused attention and recurrent kernels have neither. Turning off the recurrent ones slows convolutions too, so
    that is skipped for a ``model`` with no recurrent layer. One derivative taken through a compiled module would turn
    its compilation off for good.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if model is None or any(isinstance(module, nn.RNNBase) for module in model.modules()):
            backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
            for backend in backends:
                stack.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False
        yield
