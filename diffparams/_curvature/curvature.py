"""`curvature`: products and solves with the Hessian, the Fisher matrix and its approximations."""

from __future__ import annotations

import contextlib
import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from diffparams._clients import queries, weighting
from diffparams._curvature import conjugate, kronecker, products
from diffparams._curvature.eigen import Eigen
from diffparams._map import jobs
from diffparams._map.clients import Clients, clients
from diffparams._map.job import Job, Options
from diffparams._model.batches import checks
from diffparams._model.gradient import Loss, Objective
from diffparams._model.model import Model, functional, parts, with_tensors
from diffparams._torch.dynamo import opaque
from diffparams._utils import generators, scope
from diffparams._utils.numerics import differs
from diffparams._utils.replay_context import ReplayContext

Kind = Literal["hessian", "fisher", "kfac", "ekfac"]
Vectors = Mapping[str, Tensor]


@opaque
def curvature(
    loss: Loss,
    model: Model | nn.Module,
    batches: Any,
    *,
    kind: Kind = "hessian",
    args: tuple[Any, ...] = (),
    mask: Callable[[Any], Tensor] | None = None,
    max_factor_size: int = 4096,
    client_args: tuple[Any, ...] = (),
    has_aux: bool = False,
    chunk_size: int | None = None,
    vmap: bool | None = None,
    progress: bool = False,
) -> Curvature:
    """A curvature matrix of the mean of the clients' losses, at the model's present weights.

    The matrix is never formed. `"hessian"` and `"fisher"` read the batches for each product, with
    the same random numbers. `"kfac"` reads them once and `"ekfac"` twice, both in this call.

    Args:
        loss: `loss(net, batch, *args) -> scalar`, on one client's batch.
        model: One model. Its trainable parameters are copied.
        batches: A pytree with the clients along axis 0, or `clients(...)`; or a DataLoader, each
            batch of which is one client.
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
    with _outside("curvature()"):
        if isinstance(batches, (DataLoader, Iterator)):
            batches = clients(batches)
        objective, options = (
            Objective(loss, args, has_aux),
            Options(vmap, chunk_size, False, progress),
        )
        job = jobs.checked(None, objective, _own_copy(model), batches, client_args, options)
        if kind in ("hessian", "fisher"):
            if isinstance(batches, Clients) and batches.is_read_once:
                job = job._replace(batches=batches.held())
            return Curvature(kind, job.model, _Passes(job, kind))
        with scope.Scope():
            found = kronecker.approximation(job, mask, max_factor_size, kind == "ekfac")
        return Curvature(kind, job.model, found)


class Curvature:
    """The result of `curvature`. Its products are constants: no gradient flows through them.

    Vectors are dicts keyed like `model.params`. With a leading axis on all of their tensors, they
    hold that many queries, which share each pass over the data. Results have the same shapes.

    Attributes:
        kind: As given to `curvature`.
    """

    def __init__(self, kind: str, model: Model, matrix: _Passes | Eigen) -> None:
        self.kind, self._likes, self._matrix = kind, model.params, matrix

    def __repr__(self) -> str:
        count = sum(like.numel() for like in self._likes.values())
        return f"Curvature({self.kind!r}, {count:,} parameters)"

    @opaque
    def matvec(self, vectors: Vectors) -> dict[str, Tensor]:
        """Return the matrix times each vector, as a dict with the shapes of `vectors`."""
        with _outside("matvec()"):
            given, many = queries.stacked(vectors, self._likes, "vectors")
            if isinstance(self._matrix, Eigen):
                found = self._matrix.scaled(given, lambda values: values)
            else:
                found = self._matrix.product(given)
            return queries.named(found, self._likes, many)

    @opaque
    def solve(
        self, vectors: Vectors, *, damping: float = 0.0, max_iter: int = 100, tol: float = 1e-6
    ) -> dict[str, Tensor]:
        """Solve `(matrix + damping * I) x = vector` for each vector.

        K-FAC and EK-FAC are inverted exactly. The other kinds run conjugate gradients from zero,
        and warn if `max_iter` iterations do not bring each relative residual down to `tol`. With
        `tol=0`, they take all of those iterations and do not warn.

        Returns:
            The solutions, as a dict with the shapes of `vectors`.

        Raises:
            RuntimeError: The damped matrix is indefinite; or, for K-FAC and EK-FAC, singular.
        """
        for name, value in (("damping", damping), ("tol", tol)):
            if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
                raise ValueError(
                    f"{name} must be a finite number that is at least 0, not {value!r}."
                )
        checks.check_count(max_iter or 0, "max_iter", least=1)
        with _outside("solve()"):
            given, many = queries.stacked(vectors, self._likes, "vectors")
            for name, vector in zip(self._likes, given, strict=True):
                if not weighting.all_finite([vector]):
                    raise ValueError(f"vectors[{name!r}] holds a NaN or an infinity.")
            if not isinstance(self._matrix, Eigen):
                found = self._iterated(self._matrix, given, damping, max_iter, tol)
            elif singular := next(self._matrix.singular(damping), None):
                raise RuntimeError(
                    f"The {self.kind} matrix is singular for {singular!r} with damping={damping}. "
                    "Pass a larger damping."
                )
            else:
                found = self._matrix.scaled(given, lambda values: 1 / (values + damping))
            return queries.named(found, self._likes, many)

    def _iterated(
        self, matrix: _Passes, given: list[Tensor], damping: float, max_iter: int, tol: float
    ) -> list[Tensor]:
        def flat(tensors: list[Tensor]) -> Tensor:
            return torch.cat([tensor.reshape(len(tensor), -1) for tensor in tensors], 1)

        def apart(rows: Tensor) -> list[Tensor]:
            columns = rows.split([like.numel() for like in self._likes.values()], 1)
            pairs = zip(columns, given, strict=True)
            return [own.reshape(like.shape).to(like.dtype).contiguous() for own, like in pairs]

        def apply(rows: Tensor) -> Tensor:
            return flat(matrix.product(apart(rows))).add_(rows, alpha=damping)

        try:
            with scope.Scope():
                solution, residual = conjugate.solve(apply, flat(given), max_iter, tol)
        except conjugate.Indefinite as error:
            raise RuntimeError(
                f"The {self.kind} matrix with damping={damping} is indefinite, which conjugate "
                f"gradients cannot solve. Pass a damping well above {damping - error.args[0]:.2g}, "
                'or use the Fisher matrix (kind="fisher" or "ekfac"), which never is.'
            ) from None
        if tol and not residual <= tol:
            warnings.warn(
                f"diffparams: solve() has not converged: the relative residual is {residual:.2g} "
                f"after at most max_iter={max_iter} iterations, over tol={tol:.2g}. Raise max_iter "
                "or damping; or pass tol=0 to ask for just that many iterations.",
                stacklevel=3,
            )
        return apart(solution)


class _Passes:
    """A matrix whose every product is a pass over the clients, which must all be the same pass."""

    def __init__(self, job: Job, kind: str) -> None:
        self._job, self._kind, self._replay_context = job, kind, ReplayContext(parts(job.model)[1])
        self._seed = int(torch.randint(2**62, (), device="cpu"))
        self._losses: Tensor | None = None
        self._at_once = 0

    def product(self, vectors: list[Tensor]) -> list[Tensor]:
        with scope.Scope() as call:
            losses, totals = self._run(vectors)
            if id(self._job.objective.loss) in call.looping and self._job.options.vmap is None:
                # The attempt at `vmap` has drawn random numbers that no later pass would.
                self._job = self._job._replace(options=self._job.options._replace(vmap=False))
                losses, totals = self._run(vectors)
        weighting.check_finite(losses.isfinite(), None, "loss")
        if not weighting.all_finite(totals) and weighting.all_finite(vectors):
            raise ValueError(f"The {self._kind} matrix is not finite. Check the data and the loss.")
        self._check_repeated(losses.sort().values)
        return [total.div_(len(losses)) for total in totals]

    def _run(self, vectors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        job, device = self._job, self._job.like.device
        with generators.forked(device), self._replay_context.restored():
            if self._kind == "hessian" and not self._at_once:
                self._at_once = products.queries_at_once(job)
            for generator in generators.default_generators(device):
                generator.manual_seed(self._seed)
            if self._kind == "fisher":
                return products.fisher(job, vectors)
            return products.hessian(job, vectors, self._at_once)

    def _check_repeated(self, losses: Tensor) -> None:
        first = self._losses = losses if self._losses is None else self._losses
        with self._replay_context.restored():
            changed = first.shape != losses.shape or differs(losses, first).any()
        if changed:
            raise RuntimeError(
                "The clients' losses are not those of this curvature's first pass, so its matrix "
                "has changed. The data must stay as they are, and any shuffling or noise must come "
                "from torch's default generator. To keep a loader's batches, pass "
                "clients(list(loader))."
            )


@contextlib.contextmanager
def _outside(verb: str) -> Iterator[None]:
    if not scope.is_eager() or scope.in_differentiable_scope():
        raise RuntimeError(
            f"{verb} gives constants, so it cannot run under a torch.func transform or forward "
            "mode, in compiled code or in a loop that is differentiated. Call it outside; for many "
            "vectors, give them a leading axis."
        )
    if torch.is_inference_mode_enabled():
        raise RuntimeError(f"{verb} needs autograd. Use torch.no_grad(), not inference_mode().")
    with torch.no_grad():
        yield


def _own_copy(given: Model | nn.Module) -> Model:
    """Training goes on in place, and must not move the matrix."""
    model = functional(given)
    if model.batch_shape:
        raise ValueError("curvature() takes one model, not a stack. Call it for each of unstack().")
    for name, param in model.params.items():
        if param.is_complex():
            raise TypeError(f"curvature() takes real parameters, but {name!r} is {param.dtype}.")
    params, buffers = ([t.clone() for t in own.values()] for own in (model.params, model.buffers))
    return with_tensors(model, params=params, buffers=buffers)
