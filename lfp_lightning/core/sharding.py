"""Models whose weights are spread over ranks by FSDP2 or tensor parallelism. A forward pass is then a collective."""

from torch import Tensor, distributed, nn


def is_sharded(model: nn.Module) -> bool:
    """Whether any of the model's weights is spread over ranks."""
    return bool(_fully_sharded(model)) or any(hasattr(weight, "full_tensor") for weight in model.parameters())


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor, which for a sharded one every rank must ask for."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def reshard(*models: object) -> None:
    """Free the whole weights that FSDP2 keeps after a forward pass, and put the shards back in their place."""
    for model in models:
        for module in _fully_sharded(model):
            module.reshard()  # type: ignore[operator]


def _fully_sharded(model: object) -> list[nn.Module]:
    if not (isinstance(model, nn.Module) and distributed.is_available() and distributed.is_initialized()):
        return []
    return [module for module in model.modules() if hasattr(type(module), "set_reshard_after_backward")]
