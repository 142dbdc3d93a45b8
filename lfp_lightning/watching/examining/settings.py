"""A run's settings under the user's own names, and its layers at the start."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from torch import Tensor, nn
from torch.optim import Optimizer

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.examination import Layer, Setting, Settings
from lfp_lightning.watching.loop import Loop

_RATE, _DECAY = re.compile(r"(\b|_)lr\b|learning_?rate|\brate\b"), re.compile(r"decay|\bwd\b|\bl2\b")
_SCALE = re.compile(r"(omega|\bw_?0|sigma|\bscale|(_|\b)freq|modes|bandwidth)[^.]*$", re.IGNORECASE)
_WEIGHT = re.compile(r"(weight|lam|beta|alpha|coef|\bw_)[^.]*$")


def settings_of(loop: Loop, layers: Sequence[str]) -> Settings:
    """How a run is set up. ``layers`` are the weight matrices that a step uses, in order."""
    model, numbers = loop.model, dict(_numbers(loop.model))
    own = [name for name in numbers if _SCALE.search(name)]
    named = dict(model.named_modules())
    settings = Settings(
        optimizers=len(loop.optimizers),
        numbers={name: value for name, value in numbers.items() if _WEIGHT.search(name) and not _DECAY.search(name)},
        layers=[_layer(model, name) for name in layers],
        sequence_first=[name for name, module in named.items() if getattr(module, "batch_first", None) is False],
        pooling=[name for name, module in named.items() if "Pool" in type(module).__name__],
    )
    if own or layers:
        settings["scale"] = Setting(name=[*own, *layers][0], value=numbers[own[0]] if own else None)
    groups = [(optimizer, group) for optimizer in loop.optimizers for group in optimizer.param_groups]
    for key, pattern in (("lr", _RATE), ("weight_decay", _DECAY)):
        if not (having := [(optimizer, group) for optimizer, group in groups if group.get(key)]):
            continue
        optimizer, group = max(having, key=lambda pair: float(pair[1][key]))
        value = float(group.get(f"initial_{key}", group[key]))
        alike = (name for name, number in numbers.items() if pattern.search(name) and math.isclose(number, value))
        setting = Setting(name=next(alike, _name_in(optimizer, group, key)), value=value)
        if key == "lr":
            settings["rate"], settings["adapts"] = setting, "eps" in group
        else:
            settings["decay"] = setting
            settings["decouples"] = bool(group.get("decoupled_weight_decay", "AdamW" in type(optimizer).__name__))
    with suppress(NotApplicableError):
        if loop.optimizers and (scheduler := loop.scheduler()):
            settings["scheduler"] = type(scheduler[0]).__name__
    return settings


def _name_in(optimizer: Optimizer, group: Mapping[str, object], key: str) -> str:
    groups = optimizer.param_groups
    index = next(at for at, one in enumerate(groups) if one is group)
    differs = len({float(one.get(key) or 0) for one in groups}) > 1
    return f"{type(optimizer).__name__}'s {key}" + f" in parameter group {index}" * differs


def _numbers(model: nn.Module) -> Iterator[tuple[str, float]]:
    """The hyperparameters, and then the modules' own attributes. Of a number for each axis, the largest."""
    saved = getattr(model, "hparams", None)
    holders = [("hparams", saved)] if isinstance(saved, Mapping) else []
    holders += [
        (name, vars(one)) for name, one in model.named_modules() if not type(one).__module__.startswith("torch.")
    ]
    for owner, holder in holders:
        for key, value in holder.items():
            values = value if isinstance(value, list | tuple) and 0 < len(value) <= 3 else [value]
            if all(type(one) in (int, float) for one in values) and not str(key).startswith("_"):
                yield f"{owner}.{key}".lstrip("."), float(max(values))


def has_like_units(weight: Tensor) -> bool:
    """Whether the first row of a trainable weight is also its second and its last, but for rounding."""
    rows = weight.detach()
    return weight.requires_grad and len(rows) > 1 and all(rows[0].allclose(rows[at], 1e-3, 1e-8) for at in (1, -1))


def _layer(model: nn.Module, name: str) -> Layer:
    weight, module = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
    sample = weight.detach().flatten()[:: max(1, weight.numel() >> 12) | 1].abs().float().cpu()
    is_usual = isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d) and weight.requires_grad
    gain = math.sqrt(3 * weight[0].numel() * float(sample.square().mean())) if is_usual else None
    is_constant = has_like_units(weight) and bool(sample.min() == sample.max())
    return Layer(name=name, gain=gain, outputs=len(weight), is_constant=is_constant)
