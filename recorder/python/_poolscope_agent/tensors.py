"""Finds a program's tensors through its own objects: modules, optimizers, data sets and graphs.

Nothing here makes a tensor, computes with one, or keeps one alive.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

Named = tuple[Any, str, "str | None"]
"""A tensor, its name, and the path of its module."""

# These hold the real model as their only child. Leaving them out keeps paths the same without them.
WRAPPERS = (
    "DistributedDataParallel",
    "DataParallel",
    "OptimizedModule",
    "FullyShardedDataParallel",
    "CheckpointWrapper",
)
MOST_CHARACTERS = 300
MOST_NODES = 200_000
# Only so many items of a list or a dict are looked at. A data set may hold millions.
MOST_ITEMS = 64

_saved_names: dict[type, list[str]] = {}


def children(module: Any) -> dict[str, Any]:
    return {name: own for name, own in vars(module).get("_modules", {}).items() if own is not None}


def with_paths(modules: list[Any]) -> list[tuple[Any, str]]:
    """Each module of a model, and its path. The largest model has the paths of `named_modules`,
    and those of any other begin with its class."""

    def walk(module: Any, path: str, seen: dict[int, tuple[Any, str]]) -> None:
        if id(module) not in seen:
            seen[id(module)] = (module, path)
            is_wrapper = type(module).__name__ in WRAPPERS
            for name, child in children(module).items():
                walk(child, path if is_wrapper else f"{path}.{name}".lstrip("."), seen)

    def weight(root: Any) -> tuple[int, int]:
        tree: dict[int, tuple[Any, str]] = {}
        walk(root, "", tree)
        own = (vars(module).get("_parameters", {}).values() for module, _ in tree.values())
        # `numel` of a lazy parameter is 0.
        counts = [(p.numel(), p.requires_grad) for each in own for p in each if p is not None]
        return sum(count for count, trains in counts if trains), sum(count for count, _ in counts)

    inner = {id(child) for module in modules for child in children(module).values()}
    roots = sorted((m for m in modules if id(m) not in inner), key=weight, reverse=True)
    found: dict[int, tuple[Any, str]] = {}
    uses: dict[str, int] = {}
    for root in roots:
        name = type(root).__name__ if found else ""
        uses[name] = uses.get(name, 0) + 1
        walk(root, name if uses[name] == 1 else f"{name}#{uses[name]}", found)
    return list(found.values())


def inside(torch: Any, value: Any, name: str = "", depth: int = 2) -> Iterator[tuple[Any, str]]:
    """The tensors in a value, with their names."""
    if issubclass(type(value), torch.Tensor):
        yield value, name
    elif depth and issubclass(type(value), dict):
        for key, item in islice(dict.items(value), MOST_ITEMS):
            yield from inside(torch, item, key if type(key) is str else name, depth - 1)
    elif depth and type(value) in (list, tuple):
        for item in value[:MOST_ITEMS]:
            yield from inside(torch, item, name, depth - 1)


def parameters(modules: list[tuple[Any, str]], kind: str) -> list[Named]:
    """`kind` is `_parameters` or `_buffers`."""
    return [
        (tensor, name, path)
        for module, path in modules
        for name, tensor in vars(module).get(kind, {}).items()
        if tensor is not None
    ]


def optimized(optimizers: list[Any]) -> list[Named]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [(tensor, "", None) for group in groups for tensor in group["params"]]


def gradients(weights: list[Named]) -> Iterator[Named]:
    for tensor, name, path in weights:
        if tensor.is_leaf and tensor.grad is not None:
            yield tensor.grad, f"{name}.grad" if name else "", path


def states(torch: Any, optimizers: list[Any], weights: list[Named]) -> Iterator[Named]:
    owners = {id(tensor): (name, path) for tensor, name, path in reversed(weights)}
    for optimizer in optimizers:
        for key, state in list(optimizer.state.items()):
            owner, path = owners.get(id(key), ("", None))
            for tensor, name in inside(torch, state):
                yield tensor, f"{owner}.{name}".lstrip("."), path


def data(torch: Any, dataset: Any, depth: int = 3) -> Iterator[Named]:
    """What a data set holds in its attributes. Subsets and the like hold another data set."""
    attributes = getattr(dataset, "__dict__", {})
    for tensor, name in inside(torch, attributes):
        yield tensor, name, None
    if depth and "dataset" in attributes:
        yield from data(torch, attributes["dataset"], depth - 1)


def saved(torch: Any, outputs: Any) -> Iterator[Named]:
    """What the graph behind these outputs has saved. Nothing is unpacked, so no hook runs."""
    waiting = [tensor.grad_fn for tensor, _ in inside(torch, outputs)]
    seen: set[Any] = set()
    while waiting and len(seen) < MOST_NODES:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        if type(node) not in _saved_names:
            _saved_names[type(node)] = [n for n in dir(type(node)) if n.startswith("_raw_saved_")]
        for name in _saved_names[type(node)]:
            try:
                held = getattr(node, name)
                packed = [own.data for own in (held if type(held) is tuple else [held]) if own]
            except RuntimeError:
                # An earlier backward pass has released it.
                continue
            for tensor, _ in inside(torch, packed):
                yield tensor, "", None


def lines(torch: Any, named: Iterable[Named], without: Iterable[Named] | None = None) -> str:
    """The tensors as the recorder takes them, each once.

    With `without`, each stands for its whole storage, which is what a saved view keeps alive.
    The storages of those tensors are then left out.
    """
    whole = without is not None
    seen = {place[:2] for tensor, _, _ in without or () for place in places(torch, tensor, whole)}
    found = []
    for tensor, name, path in named:
        for device, address, size, form in places(torch, tensor, whole):
            if (device, address) not in seen:
                seen.add((device, address))
                fields = [form, name] if path is None else [form, name, path]
                found.append("\t".join([str(device), str(address), str(size), *map(field, fields)]))
    return "\n".join(found)


def field(text: str) -> str:
    return text[:MOST_CHARACTERS].replace("\t", " ").replace("\n", " ").replace("\r", " ")


def places(torch: Any, tensor: Any, whole: bool) -> Iterator[tuple[int, int, int, str]]:
    """The device, address, bytes and form of a tensor, or of those that it wraps."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            for inner, _ in inside(torch, getattr(tensor, name)):
                yield from places(torch, inner, whole)
    elif type(tensor) is torch.Tensor and tensor.is_sparse:
        yield from places(torch, tensor._indices(), whole)
        yield from places(torch, tensor._values(), whole)
    elif type(tensor).__name__ not in ("FakeTensor", "FunctionalTensor"):
        try:
            storage = tensor.untyped_storage()
            # An expanded tensor has more elements than its storage has room for.
            size = min(tensor.numel() * tensor.element_size(), storage.nbytes())
            address = tensor.data_ptr() if size and not tensor.is_meta else 0
            shape = list(tensor.shape)
            if address and whole and size < storage.nbytes():
                address, size = storage.data_ptr(), storage.nbytes()
                shape = [size // tensor.element_size()]
        except (RuntimeError, ValueError):
            # It is compressed, or lazy, or has no memory of its own for another reason.
            return
        if address:
            form = f"{str(tensor.dtype).removeprefix('torch.')}{shape}"
            yield -1 if tensor.is_cpu else tensor.get_device(), address, size, form
