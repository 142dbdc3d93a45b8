"""Walks through an autograd graph."""

from collections import deque
from collections.abc import Iterable, Iterator

from torch import nn
from torch.autograd.graph import Node


def ancestors(starts: Iterable[Node | None]) -> Iterator[Node]:
    """``starts`` and the nodes below them, nearest first."""
    waiting = deque(node for node in starts if node is not None)
    seen = set(waiting)
    while waiting:
        yield (node := waiting.popleft())
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                waiting.append(parent)


def weights(starts: Iterable[Node | None]) -> Iterator[nn.Parameter]:
    """The parameters that lie below ``starts``, nearest first."""
    leaves = (getattr(node, "variable", None) for node in ancestors(starts))
    return (leaf for leaf in leaves if isinstance(leaf, nn.Parameter))


def reaches_weights(node: Node | None) -> bool:
    return next(weights([node]), None) is not None
