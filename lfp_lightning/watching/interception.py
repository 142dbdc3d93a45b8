"""Wrapping one method of one object for the length of a run, where Lightning and torch offer no hook."""

from collections.abc import Callable
from types import MethodType


class Interception:
    """Calls ``around(method, *args, **kwargs)`` in place of ``owner``'s method. Several can be removed in any order."""

    def __init__(self, owner: object, name: str, around: Callable[..., object]) -> None:
        self._owner, self._name, self._before = owner, name, vars(owner).get(name)
        self._around: Callable[..., object] | None = around
        method = getattr(owner, name)

        def wrapper(_: object, *args: object, **kwargs: object) -> object:
            return method(*args, **kwargs) if self._around is None else self._around(method, *args, **kwargs)

        # A scheduler marks the optimizer's `step`, warns if the mark is gone, and can only wrap a bound method.
        vars(wrapper).update(getattr(method, "__dict__", {}), interception=self)
        vars(wrapper).pop("__wrapped__", None)
        self._method = vars(owner)[name] = MethodType(wrapper, owner)

    def remove(self) -> None:
        self._around, state = None, vars(self._owner)
        while top := getattr(state.get(self._name), "interception", None):
            if top._around is not None or top._method is not state[self._name]:
                break  # still in use, or wrapped by someone else since
            del state[self._name]
            state.update({} if top._before is None else {self._name: top._before})
