"""Finding a plugin from a file, a class path or the name under which it is installed."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import TypeGuard

from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.core.errors import UsageError

ENTRY_POINT_GROUP = "lfp_lightning.plugins"


def installed_plugins() -> list[EntryPoint]:
    """The entry points of our group, by name, with none of them imported."""
    return sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name)


def make_plugins(setting: str | dict[str, object]) -> list[Diagnostic]:
    """The diagnostics of one ``--plugin``: a source, or a mapping of ``source`` and the plugin's arguments."""
    arguments = {"source": setting} if isinstance(setting, str) else dict(setting)
    source = arguments.pop("source", None)
    if not isinstance(source, str):
        raise UsageError(f"The plugin {setting} names no source. Write it as {{source: FILE.py, ARGUMENT: VALUE}}.")
    classes = plugin_classes(source)
    try:
        return [plugin(**arguments) for plugin in classes]
    except TypeError as error:
        raise UsageError(f"The plugin {source} cannot be made with the arguments {arguments}: {error}") from error


def plugin_classes(source: str) -> list[type[Diagnostic]]:
    """The diagnostics in ``FILE.py``, or the one at ``FILE.py:Class``, ``module.Class`` or an installed name."""
    installed = {entry.name: entry for entry in installed_plugins()}
    file, _, name = source.rpartition(":") if ".py:" in source else (source, "", "")
    if file.endswith(".py"):
        return load_classes(source, lambda: _from_module(_import_file(Path(file)), name))
    if source in installed:
        return load_classes(source, installed[source].load)
    if "." not in source and ":" not in source:
        raise UsageError(
            f"No plugin is installed as {source!r} (installed: {', '.join(installed) or 'none'}). "
            "Give one of those, a FILE.py or a module.Class."
        )
    return load_classes(source, lambda: pkgutil.resolve_name(source))


def load_classes(source: str, load: Callable[[], object]) -> list[type[Diagnostic]]:
    """Run ``load``, which executes a plugin's code and gives a class or a module, and keep the diagnostics."""
    try:
        found = load()
    except (Exception, SystemExit) as error:
        raise UsageError(f"The plugin {source} cannot be loaded: {type(error).__name__}: {error}") from error
    if isinstance(found, ModuleType):
        candidates = [item for item in vars(found).values() if getattr(item, "__module__", None) == found.__name__]
    else:
        candidates = [found]
    classes = [item for item in dict.fromkeys(filter(inspect.isclass, candidates)) if _is_plugin(item)]
    if not classes:
        raise UsageError(f"The plugin {source} is or holds no subclass of Diagnostic with a measure method.")
    return classes


def _is_plugin(candidate: type) -> TypeGuard[type[Diagnostic]]:
    return issubclass(candidate, Diagnostic) and candidate.measure is not Diagnostic.measure


def _from_module(module: ModuleType, name: str) -> object:
    return getattr(module, name) if name else module


def _import_file(file: Path) -> ModuleType:
    """Import by name from the file's folder, so that spawned workers can import the plugin too."""
    file = file.expanduser().resolve(strict=True)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    importlib.invalidate_caches()
    spec = None if "." in file.stem else importlib.util.find_spec(file.stem)
    if spec is None or spec.origin is None or Path(spec.origin).resolve() != file:
        raise ImportError(f"the module name {file.stem!r} is taken or not valid. Rename the file.")
    return importlib.import_module(file.stem)
