"""Walks through an autograd graph."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor, nn

from lfp_lightning.observing.recording import Node

# Nodes that move, select or scale elements, and leave each the residual that it was.
_TRANSPARENT = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Alias", "Clone", "ToCopy", "Permute", "Transpose"),
    *("TBackward", "Expand", "Slice", "Select", "Index", "Masked", "Where", "Cat", "Stack", "Neg", "Mul", "Div"),
    "NanToNum",
)


def parents(node: Node) -> list[Node]:
    return [parent for parent, _ in node.next_functions if parent is not None]


def ancestors(starts: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """``starts`` and the nodes below them, nearest first. The walk does not pass a node that ``stop`` accepts."""
    waiting = deque(node for node in starts if node is not None)
    seen = set(waiting)
    while waiting:
        yield (node := waiting.popleft())
        if stop is None or not stop(node):
            unseen = [parent for parent in dict.fromkeys(parents(node)) if parent not in seen]
            seen.update(unseen)
            waiting.extend(unseen)


def is_weight(node: Node) -> bool:
    return isinstance(getattr(node, "variable", None), nn.Parameter)


def reaches_weights(node: Node) -> bool:
    return any(map(is_weight, ancestors([node])))


def is_learned(tensor: Tensor) -> bool:
    """Whether ``tensor`` depends on trainable weights. A PINN's forcing needs a gradient, but only by the input."""
    return tensor.requires_grad and (isinstance(tensor, nn.Parameter) or reaches_weights(tensor.grad_fn))


def through_transparent(node: Node) -> Iterator[Node]:
    """``node``, and those below it for as long as their elements are only moved, selected or scaled."""
    while node is not None:
        yield node
        if not node.name().startswith(_TRANSPARENT):
            return
        below = parents(node)[:1] if node.name().startswith("Div") else parents(node)
        learned = below if len(below) == 1 else [parent for parent in below if reaches_weights(parent)]
        node = learned[0] if len(learned) == 1 else None


def is_weights_alone(tensor: Tensor) -> bool:
    """Whether ``tensor`` is weights that were at most rearranged, as in a penalty on their size."""
    nodes = ancestors([tensor.grad_fn], stop=lambda node: not node.name().startswith(_TRANSPARENT))
    return all(is_weight(node) or (node.name().startswith(_TRANSPARENT) and "Mul" not in node.name()) for node in nodes)
