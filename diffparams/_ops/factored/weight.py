"""The tensor that stands in a module for a weight which is kept as a base and a `Change`.

It has no memory, and three layers keep it right:

1. A linear map, a convolution or a lookup uses the factors.
2. Any other op that Python sees gets the formed weight.
3. Whatever needs the weight itself, such as a write, a gradient by it or a read from C++, makes
   the code start again with formed weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from diffparams._ops import protection
from diffparams._ops.autocast import lowered, lowered_dtype
from diffparams._ops.factored import products
from diffparams._ops.factored.change import Change
from diffparams._ops.uses import GRAPH_ACCESS, Convolution, Linear, Lookup, Use, UseFinder
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import engine, functorch, mode_stack
from diffparams._torch.hollow import FACTS, REQUIRES_GRAD, HollowTensor
from diffparams._utils import pytrees
from diffparams._utils.fallbacks import Unsupported
from diffparams._utils.pytrees import PyTree


class UseListener(Protocol):
    """Is told of all that reads some factored weights, from which it can take their gradients.

    Attributes:
        slots: The weights that it follows.
    """

    slots: Collection[int]

    def add_use(self, use: Use, output: Tensor) -> None:
        """Note a linear map of a matrix or a lookup of a vector. A convolution comes as a map."""

    def add_formed(self, slot: int, weight: Tensor) -> None:
        """Note the formed weight, which all other ops read."""


class FactoredWeights:
    """The factored weights of one run of the user's code.

    Attributes:
        must_be_formed: Whether the code has needed a weight itself, so that the run is not valid.
    """

    def __init__(self, listener: UseListener | None = None) -> None:
        self.listener = listener
        self.level = functorch.innermost_level()
        self.must_be_formed = False
        self._read: list[tuple[Tensor, int]] = []

    def place(
        self, tensors: Sequence[Tensor], changes: Mapping[int, Change], *, formed: bool
    ) -> list[Tensor]:
        """Return `tensors` with the weights in place of their bases, factored unless `formed`."""
        placed = list(tensors)
        for slot, change in changes.items():
            source = _Source(self, slot, tensors[slot], change)
            if formed:
                placed[slot] = source.formed()
            else:
                placed[slot] = FactoredWeight(source, _View(source.base.shape, source.base.dtype))
        return placed

    def give_up(self) -> NoReturn:
        """Stop a run that needs formed weights."""
        self.must_be_formed = True
        raise Unsupported(_NEEDS_FORMING)

    def expect_unchanged(self, tensor: Tensor) -> None:
        """Have a later write to `tensor` make the run invalid."""
        plain = functorch.unwrapped(tensor)
        if not plain.is_inference():
            self._read.append((plain, engine.version(plain)))

    def is_valid(self) -> bool:
        """Return whether the run has given what it would have given with formed weights."""
        is_unchanged = all(engine.version(tensor) == version for tensor, version in self._read)
        return is_unchanged and not self.must_be_formed


_NEEDS_FORMING = (
    "This needs a weight itself, but the module holds it as factors. Inside a call the weight is "
    "then formed. Keep no module from a call: read the Model's params instead."
)


class _Source:
    """One weight, which a FactoredWeight and its views share."""

    def __init__(self, run: FactoredWeights, slot: int, base: Tensor, change: Change) -> None:
        self.run = run
        self.slot = slot
        self.base = base
        self.change = change
        self._listener = run.listener if run.listener and slot in run.listener.slots else None
        self._formed: Tensor | None = None

    def formed(self) -> Tensor:
        """Return the weight, which is formed just once."""
        if self._formed is not None:
            return self._formed
        if functorch.innermost_level() != self.run.level:
            # It would belong to a transform of the code's own, and could not outlast that.
            self.run.give_up()
        # A later op may need the graph, and a checkpoint's second run will not form it again.
        with torch.inference_mode(False), torch.enable_grad(), engine.without_checkpointing():
            self._formed = self.change.dense(self.base, self.base.shape)
            if self._listener is not None:
                self._listener.add_formed(self.slot, self._formed)
        self.run.expect_unchanged(self._formed)
        return self._formed

    def apply(self, use: Use) -> Tensor | None:
        """Return the use's output without its bias, or None if that takes the formed weight."""
        if isinstance(use.op, Lookup):
            return self._look_up(use.input, use.op)
        input = lowered(use.input)
        if isinstance(use.op, Convolution):
            return self._convolve(input, use.op)
        if input.ndim == 2:
            return self._linear(input, use.op)
        output = self._linear(input.reshape(-1, input.shape[-1]), use.op)
        return output.view(*input.shape[:-1], -1)

    def _linear(self, rows: Tensor, op: Linear) -> Tensor:
        output = products.linear(rows, self.base, self.change, transposed=op.transposed)
        return self._reported(op, rows, output)

    def _look_up(self, ids: Tensor, op: Lookup) -> Tensor:
        flat_ids = ids.reshape(-1)
        output = products.look_up(flat_ids, self.base, self.change)
        output = self._reported(Lookup(), flat_ids, output)
        if op.padding_idx is not None:
            is_padding = flat_ids == op.padding_idx % self.base.shape[0]
            output = torch.where(is_padding[:, None], output.detach(), output)
        return output.view(*ids.shape, -1)

    def _convolve(self, images: Tensor, op: Convolution) -> Tensor | None:
        needs_patches = self._listener is not None
        if needs_patches and not products.has_patches(op):
            return None
        # The convolution's own kernel is quicker than a product with the patches.
        output = op(images, lowered(self.base), None)
        count, channels, *grid = output.shape
        # So few patches take no more memory than the weight would.
        has_few_patches = products.has_patches(op) and count * math.prod(grid) <= channels
        if not (needs_patches or has_few_patches):
            return products.convolved_with_change(output, images, self.change, op, self.base.shape)

        patches = products.patches(images, op, self.base.shape[2:])
        rows = output.movedim(1, -1).reshape(-1, channels)
        rows = products.with_change(rows, patches, self.change, transposed=False)
        rows = self._reported(Linear(transposed=False), patches, rows)
        return rows.view(count, *grid, channels).movedim(-1, 1).contiguous()

    def _reported(self, op: Linear | Lookup, input: Tensor, output: Tensor) -> Tensor:
        listener = self._listener
        if listener is not None and torch.is_grad_enabled():
            if functorch.innermost_level() != self.run.level:
                self.run.give_up()
            listener.add_use(Use(op=op, slot=self.slot, input=input, weight=self.base), output)
            self.run.expect_unchanged(input)
        return output


class _View(NamedTuple):
    """What a FactoredWeight shows of its weight: some `rows`, perhaps transposed or cast.

    Attributes:
        has_graph: Whether gradients pass to the weight, as none do from a view under `no_grad`.
    """

    shape: Sequence[int]
    dtype: torch.dtype
    rows: slice | None = None
    is_transposed: bool = False
    has_graph: bool = True


class FactoredWeight(HollowTensor):
    """A weight, or a view of one, as the user's code sees it."""

    _source: _Source
    _view: _View

    def __new__(cls, source: _Source, view: _View) -> FactoredWeight:
        weight = cls.of_shape(view.shape, view.dtype, source.base.device)
        weight._source = source
        weight._view = view
        if torch.is_grad_enabled() and not functorch.transforms_active():
            # An `autograd.Function` may take it unseen, and its gradient would then be lost.
            with mode_stack.unseen():
                weight.requires_grad_().register_hook(_refuse_gradient)
        return weight

    def __init__(self, source: _Source, view: _View) -> None:
        """Leave everything to `__new__`."""

    @classmethod
    def __torch_function__(
        cls,
        func: TorchFunction,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in FACTS:
            with mode_stack.unseen():
                return func(*args, **kwargs)
        rule = _RULES.get(func)
        if rule is not None and args and _KNOWN_KEYWORDS.issuperset(kwargs):
            result = rule(func, *args, **kwargs)
        else:
            result = _as_use(func, args, kwargs)
        if result is None:
            return _on_formed(func, args, kwargs)
        return result

    def read_natively(self) -> NoReturn:
        self._source.run.give_up()

    def formed(self) -> Tensor:
        """Return the tensor for which this one stands."""
        weight = self._source.formed()
        with torch.set_grad_enabled(self._view.has_graph):
            if not self._view.has_graph:
                # This cuts the graph even where two transposes have cancelled.
                weight = weight.view_as(weight)
            if self._view.rows is not None:
                weight = weight[self._view.rows]
            if self._view.is_transposed:
                weight = weight.t()
            if self._view.dtype != weight.dtype:
                weight = weight.to(self._view.dtype)
                self._source.run.expect_unchanged(weight)
        return weight

    def viewed(self, view: _View) -> FactoredWeight:
        """Return another view of the weight, which is taken now, in the present grad mode."""
        has_graph = self._view.has_graph and torch.is_grad_enabled()
        return FactoredWeight(self._source, view._replace(has_graph=has_graph))


def _refuse_gradient(_: Tensor) -> NoReturn:
    raise RuntimeError(_NEEDS_FORMING)


def with_formed(tree: PyTree) -> PyTree:
    """Return `tree` with a tensor in place of each FactoredWeight."""
    leaves, structure = pytrees.flatten(tree)
    if FactoredWeight not in map(type, leaves):
        return tree
    return structure.unflatten(
        [leaf.formed() if type(leaf) is FactoredWeight else leaf for leaf in leaves]
    )


def _on_formed(func: TorchFunction, args: Arguments, kwargs: Keywords) -> object:
    """Run an op that has no use for the factors."""
    leaves, _ = pytrees.flatten((args, kwargs))
    weights = [leaf for leaf in leaves if type(leaf) is FactoredWeight]
    if not weights:
        # It lies in a container that cannot be rebuilt, and the kernel will find no memory.
        with mode_stack.unseen():
            return func(*args, **kwargs)
    is_written = FactoredWeight in map(type, protection.targets(func, args, kwargs))
    if is_written or func in _BY_THE_WEIGHT_ITSELF:
        weights[0]._source.run.give_up()
    args, kwargs = with_formed((args, kwargs))
    return func(*args, **kwargs)


def _as_use(func: TorchFunction, args: Arguments, kwargs: Keywords) -> Tensor | None:
    """Return the result of a linear map, a convolution or a lookup, or None for another op."""
    operands = [*args, *kwargs.values()]
    if func is torch.einsum and isinstance(operands[-1], list | tuple):
        operands = list(operands[-1])
    weights = [operand for operand in operands if type(operand) is FactoredWeight]
    if len(weights) != 1:
        return None
    (weight,) = weights
    if torch.is_grad_enabled() and not weight._view.has_graph:
        return None
    with weight.answering_facts():
        use = UseFinder([weight]).find(func, args, kwargs)
    if use is None or not _is_usual(use, weight):
        return None

    view = weight._view
    if view.is_transposed or view.rows is not None:
        if not isinstance(use.op, Linear):
            return None
        transposed = use.op.transposed != view.is_transposed
        if view.rows is not None and transposed:
            return None
        use = use._replace(op=Linear(transposed))
    output = weight._source.apply(use)
    if output is None:
        return None
    if view.rows is not None:
        output = output[..., view.rows].contiguous()
    if use.bias is not None:
        grid_axes = (1,) * (output.ndim - 2) if isinstance(use.op, Convolution) else ()
        bias = lowered(use.bias)
        output = output + (bias.view(-1, *grid_axes) if grid_axes else bias)
    return use.result(output)


def _is_usual(use: Use, weight: FactoredWeight) -> bool:
    """Return whether the use has entries, and no dtype or size that torch itself must refuse."""
    view = weight._view
    base = weight._source.base
    if use.input.numel() == 0 or 0 in view.shape:
        return False
    if isinstance(use.op, Lookup):
        return view.dtype == base.dtype
    if isinstance(use.op, Convolution) and not _fits_convolution(use, view.shape):
        return False
    dtype = lowered_dtype(base)
    operands = [tensor for tensor in (use.input, use.bias) if tensor is not None]
    return all(lowered_dtype(tensor) == dtype for tensor in operands)


def _fits_convolution(use: Use, shape: Sequence[int]) -> bool:
    op = use.op
    assert isinstance(op, Convolution)
    inputs, outputs = shape[1] * op.groups, shape[0]
    if op.transposed:
        inputs, outputs = outputs, inputs
    has_channels = use.input.ndim == len(shape) and use.input.shape[1] == inputs
    return has_channels and (use.bias is None or use.bias.shape == (outputs,))


# Each rule below takes a function and its arguments. None leaves the op to `_on_formed`.


def _transpose(_: TorchFunction, weight: FactoredWeight, *axes: int) -> Tensor | None:
    view = weight._view
    if len(view.shape) != 2 or axes not in ((), (0, 1), (1, 0), (-1, -2), (-2, -1)):
        return None
    flipped = view._replace(shape=view.shape[::-1], is_transposed=not view.is_transposed)
    return weight.viewed(flipped)


def _split(func: TorchFunction, weight: FactoredWeight, sizes: Any, dim: int = 0) -> object:
    """Cut a matrix into blocks of rows, as attention does with its packed projections."""
    view = weight._view
    if len(view.shape) != 2 or dim != 0 or view.is_transposed or view.rows:
        return None
    blocks = []
    start = 0
    for piece in func(torch.empty(view.shape[0], 0, device="cpu"), sizes):
        rows = slice(start, start + len(piece))
        block = view._replace(shape=(len(piece), view.shape[1]), rows=rows)
        blocks.append(weight.viewed(block))
        start = rows.stop
    return tuple(blocks)


def _convert(
    func: TorchFunction, tensor: Tensor, *options: object, **named: object
) -> Tensor | None:
    """Keep the factors through a cast that changes nothing, or that autocast would make anyway."""
    options = tuple(map(_template, options))
    if type(tensor) is not FactoredWeight:
        return func(tensor, *options, **named)
    base = tensor._source.base
    converted = func(_template(tensor), *options, **named)
    if converted.device != base.device:
        return None
    if converted.dtype == tensor._view.dtype:
        return tensor
    if tensor._view.dtype == base.dtype and converted.dtype == lowered_dtype(base):
        return tensor.viewed(tensor._view._replace(dtype=converted.dtype))
    return None


def _like(func: TorchFunction, weight: Tensor, *args: object, **options: object) -> object:
    """Make a new tensor, for which only the weight's dtype and device matter."""
    return func(_template(weight), *map(_template, args), **options)


def _contiguous(_: TorchFunction, weight: FactoredWeight) -> Tensor | None:
    return None if weight._view.is_transposed else weight


def _template(value: Any) -> Any:
    """Return a tensor with the dtype and the device of a FactoredWeight, or any other value."""
    if type(value) is not FactoredWeight:
        return value
    return torch.empty(0, dtype=value._view.dtype, device=value._source.base.device)


def _requires_grad(_: TorchFunction, weight: FactoredWeight) -> bool:
    leaves, _structure = pytrees.flatten((weight._source.base, weight._source.change))
    return any(isinstance(leaf, Tensor) and functorch.needs_grad(leaf) for leaf in leaves)


def _getters(*names: str) -> list[TorchFunction]:
    return [vars(Tensor.__base__)[name].__get__ for name in names]


_KNOWN_KEYWORDS = frozenset({"dim", "dtype", "device", "non_blocking"})
_RULES: dict[TorchFunction, Callable[..., object]] = {
    **dict.fromkeys([torch.t, Tensor.t, torch.transpose, Tensor.transpose], _transpose),
    **dict.fromkeys(_getters("T", "mT"), _transpose),
    **dict.fromkeys([Tensor.chunk, Tensor.split], _split),
    **dict.fromkeys([Tensor.to, Tensor.type_as, Tensor.float, Tensor.double], _convert),
    **dict.fromkeys([Tensor.new_zeros, Tensor.new_ones, Tensor.new_full], _like),
    Tensor.contiguous: _contiguous,
    REQUIRES_GRAD: _requires_grad,
}
_BY_THE_WEIGHT_ITSELF = GRAPH_ACCESS | {Tensor.retain_grad, *_getters("grad", "data", "is_leaf")}
"""The formed weight would give these only a part of the weight's gradient, or hide a write."""
