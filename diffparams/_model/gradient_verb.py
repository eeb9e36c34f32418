"""`gradient`: one loss's gradient by the parameters, and by the tensors that are tapped."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor, nn

from diffparams._model.accumulate import mark_unused
from diffparams._model.batches import checks
from diffparams._model.gradient import Loss, differentiate, unaliased
from diffparams._model.model import Model, check_single, functional, spec_of, with_tensors
from diffparams._model.selection import Only, narrowed
from diffparams._model.taps import probe
from diffparams._model.taps.names import check_names
from diffparams._model.taps.probe import Records
from diffparams._model.verb import verb
from diffparams._utils.pytrees import PyTree, record


@record
class Gradient:
    """The result of `gradient`.

    Attributes:
        loss: The scalar loss.
        grads: A dict keyed like `model.params`, with zeros where the loss ignores a parameter.
            `accumulate` skips those.
        model: The model with the buffers that the forward pass left behind.
        aux: The loss's second output with `has_aux=True`, else None.
        taps: For each name in `taps`, the records of its calls.
    """

    loss: Tensor
    grads: dict[str, Tensor]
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

    loss, probes = probe.tapped(loss, check_names(taps, "taps"))
    result = differentiate(loss, model, batch, args, has_aux=has_aux, probes=probes)
    grads = unaliased(result.dense(model))
    for grad, computed in zip(grads, result.grads, strict=True):
        if computed is None:
            mark_unused(grad)
    return Gradient(
        loss=result.loss,
        grads=dict(zip(spec_of(model).param_names, grads, strict=True)),
        model=with_tensors(whole, buffers=result.buffers),
        aux=result.aux,
        taps=probe.records(result),
    )
