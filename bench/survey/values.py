"""The jobs that take no gradient: Models as values, and stacks of tensors."""

from __future__ import annotations

import copy

import torch
from torch import Tensor

import diffparams as dp
from bench.survey.registry import Comparison, Params, Subject, job


@job("functional/module")
def functional(subject: Subject) -> Comparison:
    net = subject.net
    return Comparison(
        lambda: dp.functional(net).params, {"dict": lambda: dict(net.named_parameters())}
    )


@job("Model/call")
def call(subject: Subject) -> Comparison:
    net, params = subject.net, subject.params
    model = dp.functional(net)
    x, _ = subject.batch()
    return Comparison(
        lambda: model(x), {"functional_call": lambda: torch.func.functional_call(net, params, x)}
    )


@job("Model/replace-and-call")
def replace_and_call(subject: Subject) -> Comparison:
    """What a hypernetwork or a hand-written inner loop does with the weights that it has made."""
    net = subject.net
    made = {name: 0.5 * param for name, param in subject.params.items()}
    model = dp.functional(net)
    x, _ = subject.batch()
    return Comparison(
        lambda: model.replace(params=made)(x),
        {"functional_call": lambda: torch.func.functional_call(net, made, x)},
    )


@job("stack/modules")
def stack_modules(subject: Subject) -> Comparison:
    nets = [copy.deepcopy(subject.net) for _ in range(subject.clients)]
    return Comparison(
        lambda: dp.stack(nets).params,
        {"stack_module_state": lambda: torch.func.stack_module_state(nets)[0]},
    )


@job("stack/batches")
def stack_batches(subject: Subject) -> Comparison:
    batches = [subject.batch() for _ in range(subject.clients)]
    return Comparison(
        lambda: dp.stack(batches),
        {"default_collate": lambda: torch.utils.data.default_collate(batches)},
    )


def _table(subject: Subject) -> dict[str, Tensor]:
    """Return a tensor for each parameter, with a row for each client."""
    return {
        name: torch.randn(subject.clients, *param.shape, device=subject.device)
        for name, param in subject.params.items()
    }


@job("unstack/dict")
def unstack(subject: Subject) -> Comparison:
    table = _table(subject)

    def plain() -> list[Params]:
        rows = zip(*(tensor.unbind() for tensor in table.values()), strict=True)
        return [dict(zip(table, row, strict=True)) for row in rows]

    return Comparison(lambda: dp.unstack(table), {"unbind": plain})


@job("take+put/dict")
def take_and_put(subject: Subject) -> Comparison:
    table = _table(subject)
    ids = torch.tensor([2, 0], device=subject.device)

    def plain() -> Params:
        part = {name: tensor[ids] for name, tensor in table.items()}
        return {name: table[name].index_copy(0, ids, rows) for name, rows in part.items()}

    return Comparison(lambda: dp.put(table, ids, dp.take(table, ids)), {"index": plain})


@job("detach/Model")
def detach(subject: Subject) -> Comparison:
    params = subject.params
    model = dp.functional(subject.net)
    return Comparison(
        lambda: dp.detach(model).params,
        {"clone": lambda: {name: param.detach().clone() for name, param in params.items()}},
    )


@job("ravel/dict")
def ravel(subject: Subject) -> Comparison:
    params = subject.params

    def ours() -> Params:
        vector, unravel = dp.ravel(params)
        return unravel(vector)

    def plain() -> Params:
        vector = torch.nn.utils.parameters_to_vector(params.values())
        parts = vector.split([param.numel() for param in params.values()])
        return {name: part.view_as(params[name]) for name, part in zip(params, parts, strict=True)}

    return Comparison(ours, {"cat": plain})


@job("accumulate/dict")
def accumulate(subject: Subject) -> Comparison:
    net = subject.net
    grads = {name: torch.randn_like(param) for name, param in subject.params.items()}

    def taken() -> list[Tensor]:
        filled = [param.grad for param in net.parameters()]
        net.zero_grad()
        return filled

    def ours() -> list[Tensor]:
        dp.accumulate(net, grads)
        return taken()

    def plain() -> list[Tensor]:
        for name, param in net.named_parameters():
            param.grad = grads[name].clone()
        return taken()

    return Comparison(ours, {"clone": plain})
