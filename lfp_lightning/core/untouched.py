"""The settings under which a network can be measured, and left exactly as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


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
