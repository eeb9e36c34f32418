"""The jobs over many clients. Plain torch gets both a loop and `vmap`, where it has both."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from torch import Tensor

import diffparams as dp
from bench import maml, peers, per_client
from bench.survey.one_model import LR, STEPS, plain_grads
from bench.survey.registry import Comparison, Params, Subject, job
from bench.workloads import clipped_sums, rounds


def _stacked(rows: list[Params]) -> Params:
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def _client_grads(subject: Subject, model: Any, batches: Any, **given: Any) -> Any:
    def ours(**options: Any) -> Params:
        return dp.client_grads(subject.loss, model, batches, **given, **options).grads

    return ours


@job("client_grads/module", compiles=True)
def grads_of_module(subject: Subject) -> Comparison:
    batches = subject.batch(subject.clients)
    arguments = (subject.loss, subject.net, batches)
    plain = {"loop": per_client.loop(*arguments), "vmap": per_client.raw_vmap(*arguments)}
    return Comparison(_client_grads(subject, subject.net, batches), plain)


@job("client_grads/looped")
def looped_grads(subject: Subject) -> Comparison:
    batches = subject.batch(subject.clients)
    plain = {"loop": per_client.loop(subject.loss, subject.net, batches)}
    return Comparison(_client_grads(subject, subject.net, batches, vmap=False), plain)


@job("client_grads/stack", compiles=True)
def grads_of_stack(subject: Subject) -> Comparison:
    batches = subject.batch(subject.clients)
    nets = [copy.deepcopy(subject.net) for _ in range(subject.clients)]
    models = dp.detach(dp.stack(nets))

    def loop() -> Params:
        pairs = zip(nets, zip(*batches, strict=True), strict=True)
        return _stacked(
            [plain_grads(subject.loss(net, b), dict(net.named_parameters())) for net, b in pairs]
        )

    each = torch.func.vmap(torch.func.grad(subject.loss_at))
    plain = {"loop": loop, "vmap": functools.partial(each, models.params, batches)}
    return Comparison(_client_grads(subject, models, batches), plain)


@job("client_grads+clients/unequal", compiles=True)
def grads_of_unequal_clients(subject: Subject) -> Comparison:
    """No two clients have the same number of examples."""
    net, loss, params = subject.net, subject.loss, subject.params
    x, y = (tensor.flatten(0, 1) for tensor in subject.batch(subject.clients))
    most = max(2 * len(x) // subject.clients, subject.clients)
    batches = [(x[: most - index], y[: most - index]) for index in range(subject.clients)]

    def ours(**options: Any) -> Params:
        return dp.client_grads(loss, net, dp.clients(batches), **options).grads

    def loop() -> Params:
        return _stacked([plain_grads(loss(net, batch), params) for batch in batches])

    return Comparison(ours, {"loop": loop})


@job("client_grads+shared/stack")
def grads_on_a_shared_batch(subject: Subject) -> Comparison:
    batch = subject.batch()
    models = dp.detach(dp.stack([copy.deepcopy(subject.net) for _ in range(subject.clients)]))
    each = torch.func.vmap(torch.func.grad(subject.loss_at), in_dims=(0, None))
    plain = {"vmap": functools.partial(each, models.params, batch)}
    return Comparison(_client_grads(subject, models, dp.shared(batch)), plain)


@job("Model/stack-call")
def call_of_stack(subject: Subject) -> Comparison:
    x, _ = subject.batch(subject.clients)
    models = dp.stack([copy.deepcopy(subject.net) for _ in range(subject.clients)])
    each = torch.func.vmap(functools.partial(torch.func.functional_call, subject.net))
    return Comparison(lambda: models(x), {"vmap": functools.partial(each, models.params, x)})


@job("client_stats+examples/batch", compiles=True)
def clipped_sum_of_examples(subject: Subject) -> Comparison:
    batch = subject.batch()
    arguments = (subject.net, tuple(tensor[:, None] for tensor in batch), subject.loss)

    def ours(**options: Any) -> Params:
        return clipped_sums.ours(subject.net, dp.examples(batch), subject.loss, **options)()

    plain = {"loop": clipped_sums.loop(*arguments), "vmap": clipped_sums.raw_vmap(*arguments)}
    return Comparison(ours, plain)


@job("jacobian/module")
def jacobian(subject: Subject) -> Comparison:
    net, (x, _) = subject.net, subject.batch()

    def outputs(net: Any, x: Tensor) -> Tensor:
        return net(x).flatten()[:8]

    def outputs_at(params: Params) -> Tensor:
        return outputs(functools.partial(torch.func.functional_call, net, params), x)

    plain = functools.partial(torch.func.jacrev(outputs_at), peers.detached_params(net))
    return Comparison(lambda: dp.jacobian(outputs, net, x).grads, {"jacrev": plain})


@job("client_stats/clip", compiles=True)
def clipped_sum(subject: Subject) -> Comparison:
    arguments = (subject.net, subject.batch(subject.clients), subject.loss)

    def ours(**options: Any) -> Params:
        return clipped_sums.ours(*arguments, **options)()

    plain = {"loop": clipped_sums.loop(*arguments), "vmap": clipped_sums.raw_vmap(*arguments)}
    return Comparison(ours, plain)


@job("evaluate/module", compiles=True)
def evaluate(subject: Subject) -> Comparison:
    net, loss, batches = subject.net, subject.loss, subject.batch(subject.clients)

    @torch.no_grad()
    def loop() -> Tensor:
        return torch.stack([loss(net, batch) for batch in zip(*batches, strict=True)])

    @torch.no_grad()
    def vmap() -> Tensor:
        return torch.func.vmap(functools.partial(loss, net))(batches)

    ours = functools.partial(dp.evaluate, loss, net, batches)
    return Comparison(ours, {"loop": loop, "vmap": vmap})


def _meta_gradient(subject: Subject, *, steps: int, backward: bool = False) -> Comparison:
    net, loss = subject.net, subject.loss
    support, query = subject.batch(subject.clients), subject.batch(subject.clients)
    sgd = dp.updaters.SGD(LR)

    def ours(**options: Any) -> Params:
        tasks = dp.maml(loss, net, sgd, support, query, steps=steps, backward=backward, **options)
        if not backward:
            tasks.losses.mean().backward()
        return peers.take_grads(net)

    task = maml.Job(loss, net, support, query, steps, LR)
    return Comparison(ours, {"loop": maml.loop(task), "vmap": maml.raw_vmap(task, False)})


job("maml/one-step", compiles=True)(functools.partial(_meta_gradient, steps=1))
job("maml/five-steps", compiles=True)(functools.partial(_meta_gradient, steps=STEPS))
job("maml/backward", compiles=True)(functools.partial(_meta_gradient, steps=1, backward=True))


@job("federated_round/per_step", compiles=True)
def federated_round(subject: Subject) -> Comparison:
    net, loss, batches = subject.net, subject.loss, subject.batch(subject.clients, STEPS)

    def ours(**options: Any) -> Params:
        return rounds.ours(net, batches, loss, **options)()

    plain = {"loop": rounds.loop(net, batches, loss), "vmap": rounds.raw_vmap(net, batches, loss)}
    return Comparison(ours, plain)
