"""Finding the inputs and targets in anyone's batch, and the prediction in anyone's output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from lfp_lightning.core.errors import NotApplicableError

Unpack = Callable[[Any], object]

_INPUT_KEYS = ("x", "input", "inputs", "image", "images", "img", "pixel_values", "input_ids", "tokens", "features",
               "data", "coords", "coordinates")  # fmt: skip
_TARGET_KEYS = ("y", "target", "targets", "label", "labels")
_OUTPUT_KEYS = ("logits", "output", "outputs", "out", "prediction", "predictions", "pred", "preds", "y_hat")


def _as_mapping(value: object) -> Mapping[object, object] | None:
    if isinstance(value, Mapping):
        return value
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else None


def _tensors_named(mapping: Mapping[object, object], names: Sequence[str]) -> list[Tensor]:
    return [value for key, value in mapping.items() if str(key).lower() in names and torch.is_tensor(value)]


def _describe(value: object) -> str:
    mapping = _as_mapping(value)
    if mapping is not None:
        return f"a {type(value).__name__} with the fields {list(mapping)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {[type(item).__name__ for item in value[:8]]}"
    return f"a {type(value).__name__}"


def _infer_pair(batch: object) -> tuple[object, object]:
    mapping = _as_mapping(batch)
    if mapping is not None:
        inputs, targets = _tensors_named(mapping, _INPUT_KEYS), _tensors_named(mapping, _TARGET_KEYS)
        others = [v for v in mapping.values() if torch.is_tensor(v) and not any(v is t for t in targets)]
        inputs = inputs or others
        # With no recognised target, a second tensor may well be the target under another name.
        if len(inputs) == 1 and (len(targets) == 1 or (not targets and len(others) == 1)):
            return inputs[0], next(iter(targets), None)
        return None, None
    if isinstance(batch, list | tuple) and batch:
        return batch[0], batch[1] if len(batch) > 1 else None
    return batch, None


def split_batch(batch: object, unpack: Unpack | None = None) -> tuple[Tensor, Tensor | None]:
    """The inputs and targets of a batch; the targets are None where it has no labels.

    A tuple is read as ``(x, y, anything else)``, and a dict by its usual key names.

    >>> split_batch({"image": torch.zeros(2, 3), "label": torch.ones(2), "id": torch.arange(2)})[1]
    tensor([1., 1.])
    """
    x, y = _infer_pair(batch if unpack is None else unpack(batch))
    if not torch.is_tensor(x) or x.ndim == 0 or not (y is None or torch.is_tensor(y)):
        raise NotApplicableError(
            f"Cannot tell the inputs and targets in a batch that is {_describe(batch)}. "
            "Pass unpack=lambda batch: (x, y), giving two tensors, or x and None."
        )
    if y is not None and y.shape[:1] != x.shape[:1]:
        raise NotApplicableError(
            f"A batch has inputs of shape {tuple(x.shape)} and targets of shape {tuple(y.shape)}. "
            "Pass unpack=lambda batch: (x, y), giving one row of each for every point."
        )
    return x, y


def output_tensor(output: object) -> Tensor:
    """The prediction in what a model returned: a tensor, the only tensor in a structure, or the one so named."""
    if torch.is_tensor(output):
        return output
    mapping = _as_mapping(output)
    items = mapping.values() if mapping is not None else output if isinstance(output, list | tuple) else ()
    candidates = _tensors_named(mapping or {}, _OUTPUT_KEYS) or [v for v in items if torch.is_tensor(v) and v.ndim]
    if len(candidates) != 1:
        raise NotApplicableError(
            f"Cannot tell the prediction in a model output that is {_describe(output)}. "
            "Pass forward=lambda model, x: ..., giving one tensor."
        )
    return candidates[0]
