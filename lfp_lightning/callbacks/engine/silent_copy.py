"""A copy of a LightningModule whose ``training_step`` can be run without the real run noticing."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Module = TypeVar("Module", bound=nn.Module)


class _Silence:
    """Stands in for ``log`` and for a logger: every attribute and every call is itself."""

    def __call__(self, *args: Any, **kwargs: Any) -> "_Silence":
        return self

    def __getattr__(self, name: str) -> "_Silence":
        if name.startswith("__"):
            raise AttributeError(name)
        return self


class _SilentTrainer:
    """The real Trainer's step, epoch and settings, with loggers that drop everything."""

    logger = _Silence()
    loggers = (logger,)

    def __init__(self, trainer: Any) -> None:
        self._real = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)


class _DetachOnCopy(TorchFunctionMode):
    """Lets ``deepcopy`` pass tensors that are part of a graph, such as a loss that a module has kept."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def silent_copy(model: Module, *, share_parameters: bool = False) -> Module:
    """A deep copy that logs nothing and runs eagerly. With shared parameters its gradients are the model's."""
    memo: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters() if share_parameters}
    try:
        with _DetachOnCopy():
            clone = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ValueError(
            f"The module cannot be copied ({error}). Leave that attribute out in the module's __getstate__."
        ) from error
    # Compiling a whole LightningModule wraps its methods in closures, which a copy would share with the original.
    for name, value in list(vars(clone).items()):
        if inspect.isfunction(value) and hasattr(value, "_torchdynamo_orig_callable"):
            del vars(clone)[name]
    for original, module in zip(model.modules(), clone.modules(), strict=True):
        if hasattr(module, "log_dict"):
            trainer = original._trainer
            vars(module).update(log=_Silence(), log_dict=_Silence(), _trainer=trainer and _SilentTrainer(trainer))
    return clone


def training_loss(clone: Any, batch: Any, batch_idx: int = 0) -> Tensor | None:
    """The loss of a silent copy's ``training_step``, or None where it skips the batch."""
    # The step may write into its batch, which the real module has yet to see.
    arguments = [apply_to_collection(batch, Tensor, _fresh, allow_frozen=True), batch_idx]
    step = clone.training_step
    code = inspect.unwrap(step).__code__
    takes_index = code.co_argcount > 2 or code.co_flags & inspect.CO_VARARGS
    # Nothing would ever empty the lists in which a module collects its outputs for the end of the epoch.
    lengths = [(value, len(value)) for value in vars(clone).values() if type(value) is list]
    result = step(*arguments[: 2 if takes_index else 1])
    for collected, length in lengths:
        del collected[length:]
    return result["loss"] if isinstance(result, Mapping) else result


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
