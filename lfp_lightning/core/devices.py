"""What a device can do, and where to compute when it cannot."""

import torch
from torch import Tensor


def has_float64(device: torch.device) -> bool:
    """Whether the device can hold float64 tensors. A Mac's GPU cannot."""
    if device.type in ("cpu", "cuda"):
        return True
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def float64_device(device: torch.device) -> torch.device:
    """Where float64 work on this device's tensors is done: there if it can be, and otherwise on the CPU."""
    return device if has_float64(device) else torch.device("cpu")


def in_float64(tensor: Tensor) -> Tensor:
    """The tensor in float64, on its :func:`float64_device`."""
    return tensor.to(float64_device(tensor.device)).double()
