"""The settings under which a network can be measured, and left exactly as it was."""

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


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Put ``model`` in eval mode, and afterwards restore every submodule's flags, attributes, buffers and gradients.

    Inside, the buffers are copies that may be overwritten. The flags are set directly, because an overridden
    ``train()`` may do more, such as merging adapters into the weights.
    """
    attributes = [(module, module.training, dict(vars(module))) for module in model.modules()]
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    # An embedding with `max_norm` rescales its weight in place on every lookup.
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    rescaled = [(module.weight.data, module.weight.data.clone()) for module in embeddings if module.max_norm]
    try:
        for module in model.modules():
            module.training = False
            if module._buffers and isinstance(module._buffers, dict):
                vars(module)["_buffers"] = {k: v if v is None else v.clone() for k, v in module._buffers.items()}
        for parameter, _ in gradients:
            parameter.grad = None
        yield
    finally:
        for module, training, saved in attributes:
            vars(module).clear()
            vars(module).update(saved)
            module.training = training  # a scripted module keeps this flag outside its __dict__
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for weight, original in rescaled:
            weight.copy_(original)
