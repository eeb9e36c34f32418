"""Check the promise of `separable=True`: that a loss is the plain mean over a client's examples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diffparams._map import packing
from diffparams._map.client_job import Job
from diffparams._map.clients import Client
from diffparams._map.grouping import example_count
from diffparams._model.batches import rows
from diffparams._model.gradient_terms import GradientTerms, gradient_terms
from diffparams._model.inspection import without_effects
from diffparams._model.model import Model, spec_of, tensors_of
from diffparams._model.vectorise import ClientInputs
from diffparams._ops import terms
from diffparams._utils import numerics
from diffparams._utils.fallbacks import Unsupported
from diffparams._utils.random_state import RandomState


class _Totals(NamedTuple):
    """A client's loss, and its gradient as one vector."""

    loss: Tensor
    grad: Tensor


def obstacle_in_loss(job: Job, clients: Sequence[Client]) -> str | None:
    """Try the promise on a client of median size, and return why it could not be tried, if so.

    Raises:
        ValueError: The promise does not hold.
    """
    candidates = [client for client in clients if example_count(client) > 1]
    if not candidates:
        return None
    candidates.sort(key=example_count)
    client = candidates[len(candidates) // 2]
    with torch.no_grad(), without_effects(job.user_objects, [job.device]):
        try:
            if _is_confirmed(job, client):
                return None
            # Dropout hides the answer.
            if _is_confirmed(job._replace(model=job.model.replace(training=False)), client):
                return None
        except Unsupported:
            _check_single_example(job, client)
            return "vmap cannot run the loss on single examples"
    return "the loss is random even in eval mode, so the promise cannot be checked"


class NonfiniteExamples:
    """Refuses a client whose loss is finite although an example's is not.

    An example whose target is ignored has the mean 0 / 0. Only some clients may have such targets,
    so the trial on one client can miss them.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._clients: list[Client] = []
        self._is_finite: list[Tensor] = []

    def add(self, pack: Sequence[Client], example_losses: Tensor) -> None:
        """Note the losses of a pack's examples. Reading them would wait for the device."""
        self._clients += pack
        self._is_finite.append(example_losses.isfinite())
        if self._job.batches.listed is None:
            # A generator's clients must not be held.
            self.check()

    def check(self) -> None:
        """Look at the clients that have been added since the last check."""
        if not self._clients:
            return
        is_finite = torch.cat(self._is_finite)
        if numerics.is_readable(is_finite) and not is_finite.all():
            by_client = is_finite.cpu().split([example_count(c) for c in self._clients])
            for client, client_is_finite in zip(self._clients, by_client, strict=True):
                if not client_is_finite.all():
                    self._check_is_nonfinite(client)
        self._clients.clear()
        self._is_finite.clear()

    def _check_is_nonfinite(self, client: Client) -> None:
        job = self._job
        with torch.no_grad(), without_effects(job.user_objects, [job.device]):
            if _whole_gradient(job, client).loss.isfinite():
                raise _broken_promise(client, "its loss is finite, but that of an example is not")


def _is_confirmed(job: Job, client: Client) -> bool:
    """Compare a client with the mean of its examples. Return False if noise hides the answer."""
    random_state = RandomState.capture([job.device])
    whole = _whole_gradient(job, client)
    is_random = random_state.has_moved()
    for (name, before), after in zip(job.model.buffers.items(), whole.buffers, strict=True):
        if not torch.equal(before, after[0]) and not before.isnan().any():
            raise _broken_promise(client, f"its forward pass changes the buffer {name!r}")

    expected = _add_up(job, whole)
    from_examples = _add_up(job, packing.example_gradients(job, [client]))
    if _agree(job, from_examples, expected) or not expected.loss.isfinite():
        return True
    if is_random:
        # A second run may draw the same few masks, and so would not show that.
        return False
    second_run = _add_up(job, _whole_gradient(job, client))
    if _agree(job, second_run, expected):
        raise _broken_promise(client, "its loss or gradient is not the mean of its examples'")
    return False


def _check_single_example(job: Job, client: Client) -> None:
    try:
        _whole_gradient(job, packing.first_example(client))
    except (ValueError, RuntimeError, IndexError) as error:
        raise _broken_promise(client, "its loss fails on a single example") from error


def _whole_gradient(job: Job, client: Client) -> GradientTerms:
    """Return the client's gradient by plain autograd, with a client axis of length one."""
    result = gradient_terms(ClientInputs(job.model, client.batch), job.objective)
    return rows.stacked([([client.position], result)], "result")


def _add_up(job: Job, gradients: GradientTerms) -> _Totals:
    ones = torch.ones_like(gradients.loss)
    sums = []
    for addends, template in zip(gradients.terms, job.templates, strict=True):
        total = torch.zeros_like(template)
        for term in addends:
            total = total + terms.weighted_sum(term, ones)
        sums.append(total.reshape(-1))
    return _Totals(loss=gradients.loss.sum(), grad=torch.cat(sums))


def _agree(job: Job, actual: _Totals, expected: _Totals) -> bool:
    convolves = _may_convolve(job.model)
    loss_eps = numerics.epsilon(expected.loss, convolves=convolves)
    eps = numerics.epsilon(expected.grad, convolves=convolves)
    # A gradient may cancel to nothing, and is then judged by the size of the loss.
    scale = expected.loss.abs()
    same_loss = numerics.close(
        actual.loss, expected.loss, same_kernels=False, scale=1, eps=loss_eps
    )
    same_grad = numerics.close(actual.grad, expected.grad, same_kernels=False, scale=scale, eps=eps)
    return bool(same_loss & same_grad)


def _may_convolve(model: Model) -> bool:
    """Return whether it has a convolution or a recurrent layer, which default to TF32."""
    if any(issubclass(part.cls, nn.RNNBase) for part in spec_of(model).parts):
        return True
    return any(tensor.ndim > 2 for tensor in tensors_of(model))


def _broken_promise(client: Client, reason: str) -> ValueError:
    return ValueError(
        f"separable=True does not hold for client {client.position}: {reason}. The loss must be "
        "the plain mean of independent per-example terms: no sum, class weights, ignored targets "
        "or BatchNorm in training mode. Leave separable out."
    )
