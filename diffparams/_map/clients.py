"""`clients`: one batch per client, of any sizes, from a list or from a generator."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._model import compare, trees
from diffparams._model.batches import checks, rows
from diffparams._model.batches.micro_batches import MicroBatches
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.steps import CalledSteps, ListedSteps, UnreadSteps, read_whole
from diffparams._model.model import Model
from diffparams._model.trees import Constant, TreeSpec
from diffparams._model.verb import without_inference_tensors
from diffparams._torch.dynamo import opaque
from diffparams._utils import objects, pytrees
from diffparams._utils.pytrees import PyTree

_READ_AHEAD_CLIENTS = 256
READ_AHEAD_BYTES = 2**24
"""How far a generator is read ahead by default, to find clients of equal shapes."""

_MISSING = object()


class Client(NamedTuple):
    """One client's batch, as its tensors and the rest, and its place among the clients."""

    position: int
    tensors: list[Tensor]
    tree_spec: TreeSpec

    @property
    def name(self) -> str:
        """What messages call the batch."""
        return f"batches[{self.position}]"

    @property
    def batch(self) -> PyTree:
        """The batch as the user gave it."""
        return self.tree_spec.fill(self.tensors)

    def kind(self, first_axis: int = 0) -> Hashable:
        """Return a key that ignores only the tensors' values and their axes before `first_axis`."""
        key: list[object] = [self.tree_spec.spec]
        key += [(tensor.shape[first_axis:], tensor.dtype, tensor.device) for tensor in self.tensors]
        for leaf in self.tree_spec.leaves:
            if not isinstance(leaf, Constant):
                continue
            if objects.is_atom(leaf.value):
                # Equal values may still differ, as 1 and True do, or 0.0 and -0.0.
                key.append((type(leaf.value), leaf.value, repr(leaf.value)))
            else:
                key.append(id(leaf.value))
        return tuple(key)


class Clients:
    """The result of `clients`.

    Attributes:
        count: The number of clients, or None if only reading the source shows it.
        listed: The checked clients, or None if each call reads them anew.
    """

    def __init__(self, batches: Iterable[PyTree], separable: bool) -> None:
        self.separable = separable
        self.count: int | None = None
        self.listed: list[Client] | None = None
        self._source = batches
        self._is_spent = False
        if isinstance(batches, (list, tuple)):
            self.count = len(batches)
            # Each call reads a client's loader anew, when that client's turn comes.
            if not any(isinstance(batch, (UnreadSteps, CalledSteps)) for batch in batches):
                # In a group, a rank may have no clients. In one process, the verb refuses that.
                self.listed = []
                if batches:
                    self.listed = list(_check_each(batches))

    def __repr__(self) -> str:
        count = "read lazily" if self.count is None else self.count
        return f"clients({count}, separable={self.separable})"

    @property
    def is_read_once(self) -> bool:
        """Whether the source is a generator, which one pass uses up."""
        return isinstance(self._source, Iterator)

    def read(self) -> Iterable[PyTree]:
        """Return the source of the batches, for one pass over it."""
        if self._is_spent:
            raise RuntimeError(
                "These clients came from a generator, which is spent. Call clients() on a new "
                "generator, or on a list."
            )
        self._is_spent = self.is_read_once
        return self._source

    def with_source(self, source: Iterable[PyTree]) -> Clients:
        """Return clients like these, for which `read` gives `source`."""
        return Clients(source, self.separable)

    def each_batch(self) -> Iterable[PyTree]:
        """Return the clients' batches one by one, for one pass over them."""
        return self.read()

    def read_ahead(
        self, size: int | None, check: Callable[[Client], None] | None = None
    ) -> Iterator[list[Client]]:
        """Yield the clients in order: all at once if they are listed, or else `size` at a time.

        Args:
            check: Sees each client of a lazy source as it is read, before it is copied.
        """
        if self.listed is not None:
            yield self.listed
            return
        clients: list[Client] = []
        held_bytes = 0
        for client in _check_each(self.each_batch()):
            if check is not None:
                check(client)
            # A source may refill the same tensors, as `load_state_dict` does.
            client = client._replace(tensors=[tensor.clone() for tensor in client.tensors])
            clients.append(client)
            held_bytes += sum(tensor.numel() * tensor.itemsize for tensor in client.tensors)
            if size is None:
                is_full = len(clients) == _READ_AHEAD_CLIENTS or held_bytes >= READ_AHEAD_BYTES
            else:
                is_full = len(clients) == size
            if is_full:
                yield clients
                clients = []
                held_bytes = 0
        if clients:
            yield clients

    def held(self) -> Clients:
        """Read all the clients, and return them in a form that allows more than one pass."""
        batches = [client.batch for clients in self.read_ahead(None) for client in clients]
        return Clients(batches, self.separable)

    def first_part(self, size: int | None) -> Clients:
        """Return only as many of the clients as a run with chunks of `size` reads at first."""
        return Clients([client.batch for client in next(self.read_ahead(size))], self.separable)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Put back whatever the block reads from a generator."""
        source = self._source
        if not isinstance(source, Iterator) or self._is_spent:
            yield
            return
        taken = []

        def remember_each() -> Iterator[PyTree]:
            for batch in source:
                taken.append(trees.map_tensors(torch.clone, batch))
                yield batch

        self._source = remember_each()
        try:
            yield
        finally:
            self._source = itertools.chain(taken, source)
            self._is_spent = False


@without_inference_tensors.register
def _without_inference_tensors(tree: Clients, *, as_models: bool = False) -> Clients:
    if tree.listed is None:
        # The tensors of a lazy source are copied as they are read.
        return tree
    batches = [without_inference_tensors(client.batch) for client in tree.listed]
    return Clients(batches, tree.separable)


@opaque
def clients(batches: Iterable[PyTree], *, separable: bool = False) -> Clients:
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
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if is_iterable and not isinstance(batches, (Mapping, str)):
        return Clients(batches, separable)
    message = (
        f"clients() takes an iterable with one batch per client, not a {type(batches).__name__}."
    )
    if isinstance(batches, Mapping):
        message += " Pass its values()."
    raise TypeError(message)


def paired(support: PyTree, query: PyTree) -> Clients:
    """Return one batch `(support, query)` per task, where one or both are `clients(...)`."""
    supports = _task_batches(support, "support")
    queries = _task_batches(query, "query")

    def pairs() -> Iterator[tuple[PyTree, PyTree]]:
        both = itertools.zip_longest(supports, queries, fillvalue=_MISSING)
        for position, (task_support, task_query) in enumerate(both):
            if task_support is _MISSING or task_query is _MISSING:
                lacking = "support" if task_support is _MISSING else "query"
                raise ValueError(f"support and query differ: task {position} has no {lacking}.")
            yield read_whole(task_support), read_whole(task_query)

    separable = any(isinstance(tasks, Clients) and tasks.separable for tasks in (support, query))
    if isinstance(supports, list) and isinstance(queries, list):
        return Clients(list(pairs()), separable)
    return Clients(pairs(), separable)


def _task_batches(tasks: PyTree, name: str) -> Iterable[PyTree]:
    if not isinstance(tasks, Clients):
        stacked = read_whole(tasks)
        checks.axis_length(*trees.split(stacked), name, "tasks")
        return list(rows.each(stacked))
    if tasks.listed is None:
        return tasks.each_batch()
    return [task.batch for task in tasks.listed]


def held_tensors(batches: PyTree) -> list[Tensor]:
    """Return the tensors inside a `clients(...)` that is not read lazily, or else none."""
    if not isinstance(batches, Clients) or batches.listed is None:
        return []
    return [tensor for client in batches.listed for tensor in client.tensors]


def client_count(
    model: Model, batches: PyTree, name: str, unit: str, expected: tuple[int, str] | None = None
) -> int | None:
    """Return the number of clients, which may be 0, or None if it takes reading a generator.

    Args:
        name: What messages call the batches.
        unit: What messages call the clients.
        expected: Their number and the argument that says so, if that is not the model.
    """
    stack_shape = model.batch_shape
    if len(stack_shape) > 1:
        raise ValueError(
            f"model has the batch shape {stack_shape}, but only one axis can hold {unit}."
        )
    if stack_shape:
        expected = (stack_shape[0], "the model")
    if isinstance(batches, Clients):
        if batches.count is not None:
            check_count(batches.count, expected)
        if expected is not None:
            return expected[0]
        return batches.count

    tensors, tree_spec = trees.split(batches)
    count = checks.axis_length(tensors, tree_spec, name, unit, expected=expected)
    if count > 0 and unit == "clients":
        _check_has_examples(0, tensors, axis=1, per_step=isinstance(batches, PerStep))
    return count


def check_count(count: int, expected: tuple[int, str] | None, *, so_far: bool = False) -> None:
    """Check that there are as many clients as the argument that `expected` names has.

    Args:
        so_far: Whether more clients may follow, so that too few are no error yet.
    """
    if expected is None:
        return
    expected_count, source = expected
    if count > expected_count:
        problem = f"client {expected_count} has no entry"
    elif count < expected_count and not so_far:
        problem = f"client {count} has no batch"
    else:
        return
    amount = f"at least {count}" if so_far else str(count)
    raise ValueError(f"batches has {amount} clients but {source} has {expected_count}: {problem}.")


def _check_each(batches: Iterable[PyTree]) -> Iterator[Client]:
    """Take each batch apart, and check that it is a valid one and like the first."""
    first_spec = None
    count = 0
    for position, unread in enumerate(batches):
        batch = read_whole(unread)
        if first_spec is None or _has_variable_length(batch):
            tensors, tree_spec = trees.split(batch, as_models=True)
            client = Client(position, tensors, tree_spec)
            if not _has_variable_length(batch):
                first_spec = tree_spec
        else:
            tensors, tree_spec = trees.split_like(batch, first_spec.spec, as_models=True)
            client = Client(position, tensors, tree_spec)
            _check_same_containers(first_spec, client)
            _check_same_leaves(first_spec, client)
        _check_constants(client)
        _check_has_examples(position, tensors, axis=0, per_step=isinstance(batch, PerStep))
        count += 1
        yield client
    if count == 0:
        raise ValueError("batches has no clients. If it is a generator, it may be spent.")


def _has_variable_length(batch: PyTree) -> bool:
    """Return whether the structure of a batch, or of a task's pair, counts steps or pieces."""
    parts = batch if type(batch) is tuple else (batch,)
    return any(isinstance(part, (ListedSteps, MicroBatches)) for part in parts)


def _check_same_containers(first: TreeSpec, client: Client) -> None:
    if client.tree_spec.spec == first.spec:
        return
    paths = pytrees.leaf_paths(client.tree_spec.spec)
    first_paths = pytrees.leaf_paths(first.spec)
    extra = [f"has {path}" for path in paths if path not in first_paths]
    missing = [f"lacks {path}" for path in first_paths if path not in paths]
    difference = " and ".join(extra[:3] + missing[:3]) or "has other containers"
    raise ValueError(
        f"client {client.position} is not like client 0: {client.name} {difference}. "
        f"All clients need the same names.{checks.list_hint(first.spec)}"
    )


def _check_same_leaves(first: TreeSpec, client: Client) -> None:
    """Check that only shapes and Python values differ from the first client's."""
    if not any(first.leaves) and not any(client.tree_spec.leaves):
        return
    difference = compare.tree_spec_difference(
        first.without_python_values(), client.tree_spec.without_python_values(), client.name
    )
    if difference:
        raise ValueError(f"client {client.position} is not like client 0: {difference}.")


def _check_constants(client: Client) -> None:
    """Refuse an object in a batch that is neither a tensor, a plain value nor a function."""
    for index, leaf in enumerate(client.tree_spec.leaves):
        if isinstance(leaf, Constant) and not (objects.is_atom(leaf.value) or callable(leaf.value)):
            raise TypeError(
                f"{client.name}{pytrees.leaf_paths(client.tree_spec.spec)[index]} is a "
                f"{type(leaf.value).__name__}. {checks.how_to_pass(leaf.value)}"
            )


def _check_has_examples(position: int, tensors: list[Tensor], *, axis: int, per_step: bool) -> None:
    """Refuse a client with no examples along `axis`, or with `per_step` along the next one too."""
    # Only the first tensor tells. A later one may hold, say, the edges of a graph that has none.
    first = next((tensor for tensor in tensors if tensor.ndim > axis), None)
    stop = axis + 1
    if per_step:
        stop += 1
    if not tensors or (first is not None and 0 in first.shape[axis:stop]):
        raise ValueError(f"client {position} is empty: it has no examples. Leave it out.")
