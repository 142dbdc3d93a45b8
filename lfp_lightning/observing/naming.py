"""The names that a step itself gives to its numbers: in ``self.log``, as a dict's keys, or as its loss modules."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn

from lfp_lightning.core.internals import BATCH_VALUE
from lfp_lightning.observing.finding import Key
from lfp_lightning.observing.reading import Found
from lfp_lightning.observing.replaying import Replay
from lfp_lightning.observing.tape import Value, below

_SPLIT = re.compile(r"^(train|training|val|valid|validation)[_/ .-]|[_/ .-](train|training|val|valid|validation)$")


def number_in(logged: object) -> object:
    """What was logged, or for a metric of torchmetrics its value on the last batch."""
    return logged if (number := BATCH_VALUE.find(logged)) is None else number


def named_scalars(run: Replay) -> dict[str, Value]:
    """The single numbers with a gradient that the step logged, or that it or its modules returned in a dict."""
    tape, named = run.recorder.tape, dict[str, Value]()
    for name, item in _items(run):
        item = number_in(item)
        value = tape.find(item) if isinstance(item, Tensor) and item.numel() == 1 else None
        while value is not None and not value.tensor.requires_grad and len(value.operands) == 1:
            value = value.operands[0]
        if isinstance(item, float) and item:
            value = next((one for one in tape.scalars() if one.tensor.item() == item), None)
        if value is not None and value.tensor.requires_grad and value.tensor.numel() == 1:
            named.setdefault(str(name), value)
    return named


def _items(run: Replay) -> Iterator[tuple[object, object]]:
    for mapping in (run.recorder.logged, run.returned, *(call.output for call in run.recorder.calls)):
        yield from mapping.items() if isinstance(mapping, Mapping) else ()


def owners_names(model: nn.Module, run: Replay, found: Sequence[Found]) -> dict[Key, str]:
    """The name of each term that has one to itself, without the "train" or "val" that would tell splits apart."""
    names = {one.key: one.term.name for one in found if one.term.name}
    for name, value in named_scalars(run).items() if len(found) > 1 else ():
        inside = set(below([value]))
        if len(held := [one for one in found if one.result in inside]) == 1:
            names.setdefault(held[0].key, _SPLIT.sub("", name))
    modules = {module: name for name, module in model.named_modules() if next(module.parameters(), None) is None}
    for one in found if len(found) > 1 else ():
        if one.operation is not None and one.operation.owner in modules:
            names.setdefault(one.key, modules[one.operation.owner])
    counts = Counter(names.values())
    return {key: name for key, name in names.items() if counts[name] == 1}
