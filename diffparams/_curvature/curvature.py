"""`curvature`: products and solves with the Hessian, the Fisher matrix and its approximations."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from diffparams._clients import finiteness, queries
from diffparams._curvature import conjugate, kronecker
from diffparams._curvature.eigen import KroneckerMatrix
from diffparams._curvature.kronecker import MaskFunction
from diffparams._curvature.passes import WeightedJob
from diffparams._curvature.repeated import RepeatedPasses
from diffparams._map import Job, Options, Purpose, check_job
from diffparams._map.clients import Clients, clients
from diffparams._model.batches import checks
from diffparams._model.gradient import Loss, Objective
from diffparams._model.model import Model, functional, spec_and_tensors
from diffparams._model.selection import Only, narrowed
from diffparams._model.verb import verb
from diffparams._utils import call_context
from diffparams._utils.pytrees import PyTree

Kind = Literal["hessian", "fisher", "kfac", "ekfac"]


@verb
def curvature(
    loss: Loss,
    model: Model | nn.Module,
    batches: PyTree,
    *,
    kind: Kind = "hessian",
    args: tuple[PyTree, ...] = (),
    mask: MaskFunction | None = None,
    max_factor_size: int = 4096,
    client_args: tuple[PyTree, ...] = (),
    has_aux: bool = False,
    chunk_size: int | None = None,
    vmap: bool | None = None,
    progress: bool = False,
    only: Only = None,
) -> Curvature:
    """A curvature matrix of the mean of the clients' losses, at the model's present weights.

    The matrix is never formed. `"hessian"` and `"fisher"` read the batches for each product, with
    the same random numbers. `"kfac"` reads them once and `"ekfac"` twice, both in this call.

    Args:
        loss: `loss(net, batch, *args) -> scalar`, on one client's batch.
        model: One model. Its trainable parameters are copied.
        batches: A pytree with the clients along axis 0, or `clients(...)`; or a DataLoader, each
            batch of which is one client that counts by its number of examples.
        kind: `"hessian"`; `"fisher"`, the mean outer product of the clients' gradients; or its
            Kronecker-factored approximations `"kfac"` and `"ekfac"`.
        args: Further inputs of the loss, which all clients share.
        mask: Gives a flag for each token of one client's batch. The Kronecker factors leave out
            the rows of the others. The other kinds see padding through the loss alone.
        max_factor_size: A Kronecker factor of a higher order is kept diagonal.
        client_args: As in `client_grads`; so are the remaining options.

    Returns:
        A `Curvature`, whose `matvec` and `solve` take and give dicts keyed like `model.params`.

    Example:
        >>> def loss(net, x):
        ...     return net(x).square().sum() / 2
        >>> batches = torch.tensor([[2.0, 0.0], [0.0, 4.0]])
        >>> hessian = dp.curvature(loss, nn.Linear(2, 1, bias=False), batches)
        >>> hessian.matvec({"weight": torch.ones(1, 2)})
        {'weight': tensor([[2., 8.]])}
        >>> hessian.solve({"weight": torch.ones(1, 2)}, damping=2.0)
        {'weight': tensor([[0.2500, 0.1000]])}
    """
    if kind not in get_args(Kind):
        raise ValueError(f"kind must be one of {get_args(Kind)}, not {kind!r}.")
    if mask is not None:
        checks.check_callable(mask, "mask", "(batch) -> flags")
    checks.check_count(max_factor_size, "max_factor_size", least=0)
    _refuse_transforms("curvature()")

    is_loader = isinstance(batches, DataLoader | Iterator)
    if is_loader:
        batches = clients(batches)
    job = Job(
        purpose=Purpose.GRADIENT,
        objective=Objective(loss=loss, args=args, has_aux=has_aux),
        model=_snapshot(model, only),
        batches=batches,
        client_args=client_args,
        options=Options(vmap=vmap, chunk_size=chunk_size, progress=progress),
    )
    job = check_job(job)
    is_read_again = kind != "kfac"
    if is_read_again and isinstance(job.batches, Clients) and job.batches.is_read_once:
        job = job._replace(batches=job.batches.held())
    weighted = WeightedJob(job=job, by_size=is_loader)

    if kind in ("hessian", "fisher"):
        return Curvature(kind, job.model, RepeatedPasses(weighted, kind))
    with torch.no_grad():
        matrix = kronecker.approximate(
            weighted, mask, max_factor_size, fit_eigenvalues=kind == "ekfac"
        )
    return Curvature(kind, job.model, matrix)


class Curvature:
    """The result of `curvature`. Its products are constants: no gradient flows through them.

    Vectors are dicts keyed like `model.params`. With a leading axis on all of their tensors, they
    hold that many queries, which share each pass over the data. Results have the same shapes.

    Attributes:
        kind: As given to `curvature`.
    """

    def __init__(self, kind: str, model: Model, matrix: RepeatedPasses | KroneckerMatrix) -> None:
        self.kind = kind
        self._templates = model.params
        self._matrix = matrix

    def __repr__(self) -> str:
        count = sum(template.numel() for template in self._templates.values())
        return f"Curvature({self.kind!r}, {count:,} parameters)"

    @verb
    def matvec(self, vectors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the matrix times each vector, as a dict with the shapes of `vectors`."""
        _refuse_transforms("matvec()")
        with torch.no_grad():
            stacked, has_query_axis = queries.stacked(vectors, self._templates, "vectors")
            products = self._matrix.multiply(stacked)
            return queries.named(products, self._templates, has_query_axis)

    @verb
    def solve(
        self,
        vectors: Mapping[str, Tensor],
        *,
        damping: float = 0.0,
        max_iter: int = 100,
        tol: float = 1e-6,
    ) -> dict[str, Tensor]:
        """Solve `(matrix + damping * I) x = vector` for each vector.

        K-FAC and EK-FAC are inverted exactly. The other kinds run conjugate gradients from zero,
        until each relative residual is at most `tol`. With `tol=0`, they return what `max_iter`
        iterations give.

        Returns:
            The solutions, as a dict with the shapes of `vectors`.

        Raises:
            RuntimeError: The damped matrix is indefinite, or `max_iter` iterations do not reach
                `tol`; or, for K-FAC and EK-FAC, it is singular.
        """
        _check_non_negative(damping, "damping")
        _check_non_negative(tol, "tol")
        checks.check_count(max_iter or 0, "max_iter", least=1)
        _refuse_transforms("solve()")
        with torch.no_grad():
            stacked, has_query_axis = queries.stacked(vectors, self._templates, "vectors")
            for name, vector in zip(self._templates, stacked, strict=True):
                if not finiteness.all_finite([vector]):
                    raise ValueError(f"vectors[{name!r}] holds a NaN or an infinity.")
            if isinstance(self._matrix, KroneckerMatrix):
                solutions = self._solve_exactly(self._matrix, stacked, damping)
            else:
                solutions = self._solve_iteratively(stacked, damping, max_iter, tol)
            return queries.named(solutions, self._templates, has_query_axis)

    def _solve_exactly(
        self, matrix: KroneckerMatrix, vectors: list[Tensor], damping: float
    ) -> list[Tensor]:
        singular = matrix.singular_parameter(damping)
        if singular is not None:
            raise RuntimeError(
                f"The {self.kind} matrix is singular for {singular!r} with damping={damping}. "
                "Pass a larger damping."
            )
        return matrix.solve(vectors, damping)

    def _solve_iteratively(
        self, vectors: list[Tensor], damping: float, max_iter: int, tol: float
    ) -> list[Tensor]:
        def multiply(rows: Tensor) -> Tensor:
            products = self._matrix.multiply(_unflatten(rows, vectors))
            return _flatten(products).add_(rows, alpha=damping)

        solution = conjugate.solve(multiply, _flatten(vectors), max_iter=max_iter, tol=tol)
        if solution.negative_curvature is not None:
            needed = damping - solution.negative_curvature
            raise RuntimeError(
                f"The {self.kind} matrix with damping={damping} is indefinite, which conjugate "
                f"gradients cannot solve. Pass a damping well above {needed:.2g}, "
                'or use the Fisher matrix (kind="fisher" or "ekfac"), which never is.'
            )
        has_converged = solution.residual <= tol
        if tol > 0 and not has_converged:
            raise RuntimeError(
                f"solve() has not converged: the relative residual is {solution.residual:.2g} "
                f"after at most max_iter={max_iter} iterations, over tol={tol:.2g}. Raise max_iter "
                "or damping; or pass tol=0 to ask for just that many iterations."
            )
        return _unflatten(solution.rows, vectors)


def _flatten(vectors: list[Tensor]) -> Tensor:
    """Join a tensor `[queries, *shape]` for each parameter into `[queries, parameters]`."""
    return torch.cat([vector.reshape(len(vector), -1) for vector in vectors], dim=1)


def _unflatten(rows: Tensor, templates: list[Tensor]) -> list[Tensor]:
    """Undo `_flatten(templates)`."""
    sizes = [template.shape[1:].numel() for template in templates]
    return [
        columns.reshape(template.shape).to(template.dtype).contiguous()
        for columns, template in zip(rows.split(sizes, dim=1), templates, strict=True)
    ]


def _check_non_negative(value: object, name: str) -> None:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise ValueError(f"{name} must be a finite number that is at least 0, not {value!r}.")


def _refuse_transforms(name: str) -> None:
    if not call_context.is_eager() or call_context.keeps_graphs():
        raise RuntimeError(
            f"{name} gives constants, so it cannot run under a torch.func transform or forward "
            "mode, in compiled code or in a loop that is differentiated. Call it outside; for many "
            "vectors, give them a leading axis."
        )


def _snapshot(model: Model | nn.Module, only: Only) -> Model:
    """Copy the parameters and buffers, since training in place must not move the matrix."""
    model = narrowed(functional(model), only)
    if model.batch_shape:
        raise ValueError("curvature() takes one model, not a stack. Call it for each of unstack().")
    for name, param in model.params.items():
        if param.is_complex():
            raise TypeError(f"curvature() takes real parameters, but {name!r} is {param.dtype}.")
    spec, tensors = spec_and_tensors(model)
    copies = list(tensors)
    for group in (slice(spec.trainable_count), spec.buffers):
        copies[group] = [tensor.detach().clone() for tensor in tensors[group]]
    return Model(spec, copies)
