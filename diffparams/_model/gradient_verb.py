"""`gradient`: one loss's gradient by the parameters, and by the tensors that are tapped."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from diffparams._model import named_grads, trees
from diffparams._model.batches import checks
from diffparams._model.gradient import Loss, Objective, unaliased
from diffparams._model.gradient_terms import gradient_terms
from diffparams._model.model import Model, check_single, functional, with_tensors
from diffparams._model.named_grads import Grad
from diffparams._model.result import Result
from diffparams._model.selection import Only, narrowed
from diffparams._model.taps.names import check_names
from diffparams._model.taps.probe import Records
from diffparams._model.vectorise import ClientInputs
from diffparams._model.verb import verb
from diffparams._ops.terms import Dense, LowRank, Terms
from diffparams._utils.pytrees import PyTree, record


@record
class Gradient(Result):
    """The result of `gradient`.

    Attributes:
        loss: The scalar loss.
        grads: A dict keyed like `model.params`, with zeros where the loss ignores a parameter.
            `accumulate` skips those. With `factored=True`, some values are a `LowRank`.
        model: The model with the buffers that the forward pass left behind.
        aux: The loss's second output with `has_aux=True`, else None.
        taps: For each name in `taps`, the records of its calls.
    """

    loss: Tensor
    grads: dict[str, Any]
    model: Model
    aux: PyTree
    taps: Records


@verb
def gradient(
    loss: Loss,
    model: Model | nn.Module,
    batch: PyTree,
    *,
    args: tuple[PyTree, ...] = (),
    has_aux: bool = False,
    taps: Iterable[str] = (),
    only: Only = None,
    factored: bool = False,
) -> Gradient:
    """Differentiate `loss(net, batch, *args)` by the model's trainable parameters.

    The result is itself differentiable, unless under `torch.no_grad()`. No `.grad` is touched.

    Args:
        loss: Returns a scalar, or `(scalar, aux)` with `has_aux=True`.
        model: One Model or module.
        batch: Any pytree.
        args: Further inputs of the loss: constant for this gradient, differentiable from outside.
        has_aux: Whether the loss also returns a pytree to pass on.
        taps: Names, as for `Taps`, whose inputs, values and gradients to return too.
        only: Differentiate by these parameters alone: a name, a glob pattern such as `"head.*"`, or
            several. Patterns match trainable parameters, and an exact name may pick a frozen one.
        factored: Give a `LowRank` for each matrix that only linear maps read, with a column of
            `left` and a row of `right` for each row that those have seen, in their order.

    Returns:
        A `Gradient`, with the 0-d `loss`, and `grads` with the parameters' names and shapes.

    Example:
        >>> def loss(net, x):
        ...     return net(x).sum()
        >>> dp.gradient(loss, nn.Linear(2, 1), torch.tensor([3.0, 4.0])).grads
        {'weight': tensor([[3., 4.]]), 'bias': tensor([1.])}
    """
    whole = functional(model)
    model = narrowed(whole, only)
    args = checks.check_args(args)
    checks.check_loss(loss, model)
    check_single(model, "gradient()")
    checks.check_devices(model=model, batch=batch, args=args)
    checks.check_flags(factored=factored)

    taps = check_names(taps, "taps")
    objective = Objective(loss, args=args, has_aux=has_aux, taps=taps, factored=factored)
    result = gradient_terms(ClientInputs(model, batch), objective)
    return Gradient(
        loss=result.loss,
        grads=_named(result.terms, model.params, factored=factored),
        model=with_tensors(whole, buffers=result.buffers),
        aux=result.aux,
        taps=result.taps,
    )


def _named(
    gradients: Sequence[Terms], params: dict[str, Tensor], *, factored: bool
) -> dict[str, Grad]:
    """Return each parameter's one term, or else zeros, in memory of its own."""
    grads: dict[str, Grad] = {}
    dense: dict[str, Tensor] = {}
    for (name, param), addends in zip(params.items(), gradients, strict=True):
        match addends:
            case [Dense(grad)]:
                grads[name] = dense[name] = grad
            case [LowRank() as factors]:
                # A factor may be the user's batch, or be shared with another layer's.
                grads[name] = trees.map_tensors(Tensor.clone, factors)
            case _:
                grads[name] = named_grads.zeros(param, factored=factored)
                named_grads.mark_unused(grads[name])
    return grads | dict(zip(dense, unaliased(list(dense.values())), strict=True))
