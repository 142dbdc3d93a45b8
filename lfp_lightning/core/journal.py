"""Shallow copies of containers and variables, from which they are put back in place."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Set
from contextlib import suppress
from itertools import islice
from operator import is_

from lfp_lightning.core.patching import read, write

Marks = tuple[int, int, int]


class Journal:
    """A record of what each container and variable held when it was noted.

    Nothing is copied deeply, so aliases and closures stay what they were.

    Attributes:
        empty: Containers that held nothing. A module has a dozen, so they are not copied.
    """

    def __init__(self) -> None:
        self.empty: list = []
        self._dicts: list[tuple[dict, dict]] = []
        self._collections: list[tuple[list | set | deque, list]] = []
        self._variables: dict[tuple[int, str], tuple[object, str, object]] = {}

    def note_dict(self, mapping: dict) -> dict:
        self._dicts.append((mapping, saved := dict(mapping)))
        return saved

    def note_collection(self, collection: list | set | deque) -> list:
        self._collections.append((collection, items := list(collection)))
        return items

    def note_variable(self, owner: object, name: str) -> object:
        """Note a global, a class's attribute, a slot or a cell's contents, unless that was done, and give its value."""
        return self._variables.setdefault((id(owner), name), (owner, name, read(owner, name)))[2]

    def marks(self) -> Marks:
        return len(self._dicts), len(self._collections), len(self._variables)

    def replace(self, ids: Set[int], replaced: Callable[[object], object], since: Marks = (0, 0, 0)) -> None:
        """Put ``replaced(item)`` wherever an item with one of those ``ids`` was noted."""
        for mapping, saved in self._dicts[since[0] :]:
            if not ids.isdisjoint(map(id, saved.values())):
                for key, item in saved.items():
                    if id(item) in ids:
                        mapping[key] = replaced(item)
        for collection, items in self._collections[since[1] :]:
            if not ids.isdisjoint(map(id, items)):
                _refill(collection, map(replaced, items))
        for owner, name, value in islice(self._variables.values(), since[2], None):
            if id(value) in ids:
                write(owner, name, replaced(value))

    def restore(self) -> None:
        """Put back whatever has changed."""
        for owner, name, value in self._variables.values():
            if read(owner, name) is not value:
                with suppress(AttributeError):  # a field that only its extension can set
                    write(owner, name, value)
        for mapping, saved in self._dicts:
            is_same = len(mapping) == len(saved) and all(map(is_, mapping.values(), saved.values()))
            if not (is_same and all(map(is_, mapping, saved))):
                _restore_dict(mapping, saved)
        for collection, items in self._collections:
            if not _identical(collection, items):
                _refill(collection, items)
        for container in filter(None, self.empty):
            container.clear()


def _restore_dict(mapping: dict, saved: dict) -> None:
    """Put ``saved`` back into ``mapping``. Another thread may be reading that, so only a new order empties it."""
    for key in mapping.keys() - saved.keys():
        del mapping[key]
    if not _identical(mapping, saved):
        mapping.clear()
    if type(mapping) is dict:
        mapping.update(saved)
    else:  # a Counter's update would add
        for key, item in saved.items():
            mapping[key] = item


def _refill(collection: list | set | deque, items: Iterable[object]) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)


def _identical(one: Collection, other: Collection) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))
