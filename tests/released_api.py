"""A description of the public names that later releases can be held to.

`python -m tests.released_api > tests/stored/api-N.json` adds the description of a new release.
"""

import dataclasses
import importlib
import inspect
import json
import re

PACKAGES = ("callbacks", "data", "forecast", "measure", "models", "report", "runs", "simplicity", "testing", "theory")
OTHERS = {"experiments": ("run_experiment", "EXPERIMENTS"), "record": ("Record", "load_records", "save_records")}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def parameters(function):
    """`[name, kind, default]` for each parameter. A class's `**options` stand for its base class's parameters."""
    found = inspect.signature(function).parameters.values()
    described = [
        [p.name, p.kind.name, None if p.default is p.empty else re.sub(r" at 0x\w+", "", repr(p.default))]
        for p in found
        if p.kind not in _VARIADIC
    ]
    if inspect.isclass(function) and any(p.kind is p.VAR_KEYWORD for p in found) and is_ours(function.__base__):
        own = {name for name, _, _ in described}
        described += [[name, "KEYWORD_ONLY", d] for name, _, d in parameters(function.__base__) if name not in own]
    return described


def is_ours(cls):
    return cls.__module__.startswith("lfp_lightning")


def members(cls):
    """The public methods, properties and fields that our own classes give to `cls`."""
    names = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
    names |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    inherited = {name for base in cls.__mro__ if not is_ours(base) for name in vars(base)}
    return sorted(name for name in names - inherited if not name.startswith("_"))


def describe():
    """Each public name with its parameters, or with None where it is not called."""
    exports = {package: importlib.import_module(f"lfp_lightning.{package}").__all__ for package in PACKAGES} | OTHERS
    described = {}
    for package, names in exports.items():
        for name in names:
            item = getattr(importlib.import_module(f"lfp_lightning.{package}"), name)
            is_error = inspect.isclass(item) and issubclass(item, Exception)
            described[f"{package}.{name}"] = parameters(item) if callable(item) and not is_error else None
            for member in members(item) if inspect.isclass(item) else ():
                value = getattr(item, member, None)
                described[f"{package}.{name}.{member}"] = parameters(value) if callable(value) else None
    return described


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(found)}" for name, found in describe().items()) + "\n}")
