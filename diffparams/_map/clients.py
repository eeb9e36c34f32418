"""`clients`: batches of any sizes, read a window at a time."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._model import compare, trees
from diffparams._model.batches import checks, rows
from diffparams._model.batches.micro_batches import MicroBatches
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.steps import Called, Listed, Unread, read_whole
from diffparams._model.model import Model
from diffparams._model.trees import Constant, TreeSpec
from diffparams._model.verb import without_inference_tensors
from diffparams._torch.dynamo import opaque
from diffparams._utils import objects, pytrees

_WINDOW_CLIENTS, _WINDOW_BYTES = 256, 2**24
"""How far a generator is read ahead by default, to find clients of equal shapes."""


class Client(NamedTuple):
    """One client's batch, taken apart."""

    position: int
    tensors: list[Tensor]
    tree_spec: TreeSpec

    @property
    def name(self) -> str:
        return f"batches[{self.position}]"

    @property
    def batch(self) -> Any:
        return self.tree_spec.fill(self.tensors)

    def kind(self, first_axis: int = 0) -> tuple[Any, ...]:
        """Equal for clients that differ only in their tensors' values, and before `axis`."""
        facts = [(t.shape[first_axis:], t.dtype, t.device) for t in self.tensors]
        values = [leaf.value for leaf in self.tree_spec.leaves if isinstance(leaf, Constant)]
        return (
            self.tree_spec.spec,
            *facts,
            *((type(v), v if objects.is_atom(v) else id(v)) for v in values),
        )


class Clients:
    """The result of `clients`."""

    def __init__(self, batches: Iterable[Any], separable: bool) -> None:
        self.separable = separable
        self._source, self._spent = batches, False
        self._known = None
        listed = batches if isinstance(batches, (list, tuple)) else None
        # Each call reads a client's loader anew, when that client's turn comes.
        if listed is not None and not any(isinstance(one, (Unread, Called)) for one in listed):
            # In a group, a rank may have no clients; in one process, the verb refuses that.
            self._known = list(_parsed(listed)) if listed else []
        self.count = None if listed is None else len(listed)
        """None until a lazy source has been read, which is every time."""

    def __repr__(self) -> str:
        count = "read lazily" if self.count is None else self.count
        return f"clients({count}, separable={self.separable})"

    def read(self) -> Iterable[Any]:
        """A lazy source, for one pass over it."""
        if self._spent:
            raise RuntimeError(
                "These clients came from a generator, which is spent. Call clients() on a new "
                "generator, or on a list."
            )
        self._spent = self.is_read_once
        return self._source

    @property
    def listed(self) -> list[Client] | None:
        return self._known

    @property
    def is_read_once(self) -> bool:
        return isinstance(self._source, Iterator)

    def held(self) -> Clients:
        """The same clients, read now, for more than one pass."""
        every = [client.batch for window in self.windows(None) for client in window]
        return Clients(every, self.separable)

    def mapped(self, fn: Callable[[Any], Any]) -> Clients:
        """With `fn` applied to each batch. A lazy source is copied as it is read, and stays."""
        if self._known is None:
            return self
        return Clients([fn(client.batch) for client in self._known], self.separable)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """What is read from a generator meanwhile is there to be read again afterwards."""
        source, taken = self._source, []
        if not isinstance(source, Iterator) or self._spent:
            yield
            return

        def kept(batch: Any) -> Any:
            taken.append(trees.map_tensors(torch.clone, batch))
            return batch

        self._source = map(kept, source)
        try:
            yield
        finally:
            self._source, self._spent = itertools.chain(taken, source), False

    def windows(self, size: int | None) -> Iterator[list[Client]]:
        """The clients in order: all at once, or if they are read lazily, `size` at a time."""
        if self._known is not None:
            yield self._known
            return
        window: list[Client] = []
        held = 0
        for client in _parsed(self.read()):
            # A source may refill the same tensors, as `load_state_dict` does.
            client = client._replace(tensors=[tensor.clone() for tensor in client.tensors])
            window.append(client)
            held += sum(tensor.numel() * tensor.itemsize for tensor in client.tensors)
            if len(window) == (size or _WINDOW_CLIENTS) or (not size and held >= _WINDOW_BYTES):
                yield window
                window, held = [], 0
        if window:
            yield window


@without_inference_tensors.register
def _(tree: Clients, *, as_models: bool = False) -> Clients:
    return tree.mapped(without_inference_tensors)


@opaque
def clients(batches: Iterable[Any], *, separable: bool = False) -> Clients:
    """Mark one batch per client, of any sizes, where a verb would take a stacked pytree.

    Nothing is padded: clients of equal shapes run together, and results keep the given order.

    Args:
        batches: Pytrees of one structure, or `steps` or `micro_batches` of any lengths. Anything
            but a list or a tuple is read a chunk at a time.
        separable: Promises that the loss is the plain mean of independent terms, one per example
            along axis 0, so that all examples can run together. The promise is spot-checked.

    Returns:
        A wrapper to pass as a verb's `batches`, `support` or `query`.

    Example:
        >>> unequal = dp.clients([torch.ones(3, 2), torch.ones(5, 2)])
        >>> dp.client_grads(lambda net, x: net(x).sum(), nn.Linear(2, 1), unequal).flat()
        tensor([[3., 3., 3.],
                [5., 5., 5.]])
    """
    listed = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not listed or isinstance(batches, (Mapping, str)):
        hint = " Pass its values()." * isinstance(batches, Mapping)
        raise TypeError(
            f"clients() takes an iterable with one batch per client, not a "
            f"{type(batches).__name__}.{hint}"
        )
    return Clients(batches, separable)


def paired(support: Any, query: Any) -> Clients:
    """One batch `(support, query)` per task, where one or both of them are `clients(...)`."""

    def items(tasks: Any, name: str) -> Iterable[Any]:
        if not isinstance(tasks, Clients):
            checks.axis_length(*trees.split(tasks := read_whole(tasks)), name, "tasks")
            return list(rows.each(tasks))
        return tasks.read() if tasks._known is None else [task.batch for task in tasks._known]

    def pairs() -> Iterator[tuple[Any, Any]]:
        for position, pair in enumerate(itertools.zip_longest(*sources, fillvalue=...)):
            if pair[0] is ... or pair[1] is ...:
                lacking = "support" if pair[0] is ... else "query"
                raise ValueError(f"support and query differ: task {position} has no {lacking}.")
            yield read_whole(pair[0]), read_whole(pair[1])

    sources = items(support, "support"), items(query, "query")
    known = all(isinstance(source, list) for source in sources)
    separable = any(isinstance(tasks, Clients) and tasks.separable for tasks in (support, query))
    return Clients(list(pairs()) if known else pairs(), separable)


def _parsed(batches: Iterable[Any]) -> Iterator[Client]:
    first, position = None, -1
    for position, batch in enumerate(map(read_whole, batches)):
        if _has_own_length(batch):
            client = Client(position, *trees.split(batch, as_models=True))
        elif first is None:
            tensors, first = trees.split(batch, as_models=True)
            client = Client(position, tensors, first)
        else:
            client = Client(position, *trees.split_like(batch, first.spec, as_models=True))
            _check_like(first, client)
        _check_leaves(client)
        _check_examples(position, client.tensors, 0, isinstance(batch, PerStep))
        yield client
    if position < 0:
        raise ValueError("batches has no clients. If it is a generator, it may be spent.")


def _has_own_length(batch: Any) -> bool:
    """Whether its structure counts steps or pieces. It may be a task's pair of sets."""
    sets = batch if type(batch) is tuple else (batch,)
    return any(isinstance(one, (Listed, MicroBatches)) for one in sets)


def _check_like(first: TreeSpec, client: Client) -> None:
    """Only shapes and Python values may differ from the first client's."""
    if client.tree_spec.spec != first.spec:
        ours, theirs = (pytrees.leaf_paths(s.spec) for s in (client.tree_spec, first))
        how = [f"has {path}" for path in ours if path not in theirs][:3]
        how += [f"lacks {path}" for path in theirs if path not in ours][:3]
        raise ValueError(
            f"client {client.position} is not like client 0: {client.name} "
            f"{' and '.join(how) or 'has other containers'}. All clients need the same names."
            f"{checks.list_hint(first.spec)}"
        )
    if any(first.leaves) or any(client.tree_spec.leaves):
        blank = Constant(...)
        one, other = (
            s._replace(leaves=tuple(blank if isinstance(x, Constant) else x for x in s.leaves))
            for s in (first, client.tree_spec)
        )
        if how_else := compare.tree_spec_difference(one, other, client.name):
            raise ValueError(f"client {client.position} is not like client 0: {how_else}.")


def _check_leaves(client: Client) -> None:
    for index, leaf in enumerate(client.tree_spec.leaves):
        if isinstance(leaf, Constant) and not (objects.is_atom(leaf.value) or callable(leaf.value)):
            raise TypeError(
                f"{client.name}{pytrees.leaf_paths(client.tree_spec.spec)[index]} is a "
                f"{type(leaf.value).__name__}. {checks.how_to_pass(leaf.value)}"
            )


def _check_examples(position: int, tensors: list[Tensor], axis: int, per_step: bool) -> None:
    """Only the first tensor tells: a later one may hold, say, the edges of a graph with none."""
    first = next((tensor for tensor in tensors if tensor.ndim > axis), None)
    if not tensors or (first is not None and 0 in first.shape[axis : axis + 1 + per_step]):
        raise ValueError(f"client {position} is empty: it has no examples. Leave it out.")


def held_tensors(batches: Any) -> list[Tensor]:
    """The tensors inside a `clients(...)` that is not read lazily."""
    known = batches._known if isinstance(batches, Clients) else None
    return [tensor for client in known or () for tensor in client.tensors]


def client_count(model: Model, batches: Any, name: str, unit: str) -> int | None:
    """The number of clients or tasks, which may be 0, unless it takes reading a generator."""
    if len(stack := model.batch_shape) > 1:
        raise ValueError(f"model has the batch shape {stack}, but only one axis can hold {unit}.")
    expected = (stack[0], "the model") if stack else None
    if isinstance(batches, Clients):
        if batches.count is not None:
            check_count(batches.count, expected)
        return stack[0] if stack else batches.count
    tensors, tree_spec = trees.split(batches)
    count = checks.axis_length(tensors, tree_spec, name, unit, expected=expected)
    if count and unit == "clients":
        _check_examples(0, tensors, 1, isinstance(batches, PerStep))
    return count


def check_count(found: int, expected: tuple[int, str] | None, *, so_far: bool = False) -> None:
    """There are as many clients as another argument, named in `expected`, says."""
    if expected is not None and (found > expected[0] if so_far else found != expected[0]):
        count, source = expected
        odd = f"client {min(found, count)} has no {'entry' if found > count else 'batch'}"
        raise ValueError(
            f"batches has {'at least ' * so_far}{found} clients but {source} has {count}: {odd}."
        )
