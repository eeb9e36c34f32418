"""A matrix that is never formed, whose every product is the same pass over the clients."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from diffparams._clients import finiteness
from diffparams._curvature import products
from diffparams._curvature.passes import PassResult, WeightedJob
from diffparams._model import vectorise
from diffparams._model.model import tensors_of
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import faking
from diffparams._utils import numerics, random_state
from diffparams._utils.replay_context import ReplayContext


class RepeatedPasses:
    """The Hessian or the Fisher matrix of the clients of `weighted`.

    Each pass has the settings of this moment and the same random numbers. A pass that gives other
    losses all the same is refused.
    """

    def __init__(self, weighted: WeightedJob, kind: str) -> None:
        self._weighted = weighted
        self._kind = kind
        self._replay_context = ReplayContext(tensors_of(weighted.job.model))
        self._seed = int(torch.randint(2**62, (), device="cpu"))
        self._first_losses: Tensor | None = None
        self._is_random = False
        self._queries_at_once: int | None = None

    def multiply(self, vectors: list[Tensor]) -> list[Tensor]:
        """Return the matrix times `vectors`, which has `[queries, *shape]` for each parameter."""
        totals, result = self._run(vectors)
        job = self._weighted.job
        if job.options.vmap is None and vectorise.vmap_has_failed(id(job.objective.loss)):
            # The attempt at `vmap` has drawn random numbers that no later pass would.
            job = job._replace(options=job.options._replace(vmap=False))
            self._weighted = self._weighted._replace(job=job)
            totals, result = self._run(vectors)

        finiteness.check_finite(result.losses.isfinite(), None, "loss")
        if not finiteness.all_finite(totals) and finiteness.all_finite(vectors):
            raise ValueError(f"The {self._kind} matrix is not finite. Check the data and the loss.")
        self._check_losses(result.losses.sort().values)
        total_weight = result.weights.sum()
        return [total.div_(total_weight) for total in totals]

    def _run(self, vectors: list[Tensor]) -> tuple[list[Tensor], PassResult]:
        with self._replay_context.restored():
            if self._kind == "fisher":
                with self._same_random_numbers():
                    return products.fisher(self._weighted, vectors)

            if self._queries_at_once is None:
                with random_state.preserved([self._weighted.job.device]):
                    self._queries_at_once = products.hessian_queries_at_once(self._weighted.job)
            with self._same_random_numbers():
                return products.hessian(self._weighted, vectors, self._queries_at_once)

    @contextlib.contextmanager
    def _same_random_numbers(self) -> Iterator[None]:
        """Seed the default generators for a pass, unless the first one has drawn nothing.

        The generators belong to the process, so other threads repeat their numbers while they are
        seeded. That is why they are left as they are wherever possible.
        """
        is_first = self._first_losses is None
        if not is_first and not self._is_random:
            yield
            return

        device = self._weighted.job.device
        with random_state.preserved([device]):
            for generator in random_state.default_generators(device):
                generator.manual_seed(self._seed)
            if not is_first:
                yield
                return
            with _DrawDetector() as detector:
                yield
            self._is_random = detector.has_drawn

    def _check_losses(self, losses: Tensor) -> None:
        if self._first_losses is None:
            self._first_losses = losses
            return
        if losses.shape == self._first_losses.shape:
            # Autocast decides how much rounding to expect.
            with self._replay_context.restored():
                if numerics.close(losses, self._first_losses, same_kernels=True):
                    return
        raise RuntimeError(
            "The clients' losses are not those of this curvature's first pass, so its matrix "
            "has changed. The data must stay as they are, and any shuffling or noise must come "
            "from torch's default generator. To keep a loader's batches, pass "
            "clients(list(loader))."
        )


class _DrawDetector(faking.DispatchMode):
    """Notices whether this thread runs a random op. A generator's state would show any thread's."""

    has_drawn = False

    def __torch_dispatch__(
        self,
        func: TorchFunction,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        if faking.has_tag(func, torch.Tag.nondeterministic_seeded):
            self.has_drawn = True
        return func(*args, **(kwargs or {}))
