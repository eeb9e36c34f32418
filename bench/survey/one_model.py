"""The jobs that differentiate one model: a gradient, inner steps, loops and taps."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import diffparams as dp
from bench import peers
from bench.survey.registry import Comparison, Params, Subject, job

LR = 0.01
STEPS = 5


def plain_grads(value: Tensor, params: Params, **options: bool) -> dict[str, Tensor]:
    """Return `torch.autograd.grad` by name."""
    grads = torch.autograd.grad(value, list(params.values()), **options)
    return dict(zip(params, grads, strict=True))


def plain_steps(subject: Subject, batches: Iterable[Any]) -> Params:
    """Return the weights after a differentiable step of SGD on each batch."""
    params = subject.params
    for batch in batches:
        grads = plain_grads(subject.loss_at(params, batch), params, create_graph=True)
        params = {name: param.add(grads[name], alpha=-LR) for name, param in params.items()}
    return params


@job("gradient/module")
def gradient_of_module(subject: Subject) -> Comparison:
    net, loss, params, batch = subject.net, subject.loss, subject.params, subject.batch()
    return Comparison(
        lambda: dp.gradient(loss, net, batch).grads,
        {"autograd": lambda: plain_grads(loss(net, batch), params, create_graph=True)},
    )


@job("gradient/Model")
def gradient_of_model(subject: Subject) -> Comparison:
    made = {name: 0.5 * param for name, param in subject.params.items()}
    model = dp.functional(subject.net).replace(params=made)
    batch = subject.batch()
    return Comparison(
        lambda: dp.gradient(subject.loss, model, batch).grads,
        {"autograd": lambda: plain_grads(subject.loss_at(made, batch), made, create_graph=True)},
    )


@job("micro_batches/gradient")
def gradient_in_pieces(subject: Subject) -> Comparison:
    net, loss = subject.net, subject.loss
    pieces = [subject.batch() for _ in range(4)]

    @torch.no_grad()
    def ours() -> Params:
        return dp.gradient(loss, net, dp.micro_batches(pieces)).grads

    def plain() -> Params:
        for piece in pieces:
            (loss(net, piece) / len(pieces)).backward()
        return peers.take_grads(net)

    return Comparison(ours, {"backward": plain})


def _meta_gradient(subject: Subject, marked: Any, batches: Iterable[Any], **given: Any) -> Any:
    """Compare a held-out loss's gradient through `adapt` on `marked` and steps on `batches`."""
    net, loss, params, held_out = subject.net, subject.loss, subject.params, subject.batch()
    sgd = dp.updaters.SGD(LR)

    def ours(**options: Any) -> Params:
        adapted = dp.adapt(loss, net, sgd, marked, **given, **options)
        return plain_grads(loss(adapted.model, held_out), params)

    def plain() -> Params:
        return plain_grads(subject.loss_at(plain_steps(subject, batches), held_out), params)

    return Comparison(ours, {"loop": plain})


@job("adapt/one-step", compiles=True)
def adapt_once(subject: Subject) -> Comparison:
    batch = subject.batch()
    return _meta_gradient(subject, batch, [batch])


@job("adapt+per_step/module", compiles=True)
def adapt_per_step(subject: Subject) -> Comparison:
    batches = subject.batch(STEPS)
    return _meta_gradient(subject, dp.per_step(batches), list(zip(*batches, strict=True)))


@job("adapt+steps/loader", compiles=True)
def adapt_on_loader(subject: Subject) -> Comparison:
    x, y = subject.batch(STEPS)
    loader = DataLoader(TensorDataset(x.flatten(0, 1), y.flatten(0, 1)), batch_size=x.shape[1])
    return _meta_gradient(subject, dp.steps(loader), loader)


@job("adapt/adam-no-graph", compiles=True)
def train_with_adam(subject: Subject) -> Comparison:
    net, loss, batch = subject.net, subject.loss, subject.batch()
    # Adam's first steps are the gradients' signs, which rounding decides unless `eps` is large.
    settings = {"lr": LR, "eps": 1e-3}
    adam = dp.updaters.Adam(**settings)
    worker = copy.deepcopy(net)

    @torch.no_grad()
    def ours(**options: Any) -> Params:
        return dp.adapt(loss, net, adam, batch, steps=STEPS, **options).model.params

    def plain() -> Params:
        worker.load_state_dict(net.state_dict())
        optimizer = torch.optim.Adam(worker.parameters(), **settings)
        for _ in range(STEPS):
            loss(worker, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        return dict(worker.named_parameters())

    return Comparison(ours, {"torch.optim": plain})


@job("compile/meta-step", compiles=True)
def compiled_function(subject: Subject) -> Comparison:
    net, loss, params = subject.net, subject.loss, subject.params
    batch, held_out = subject.batch(), subject.batch()
    sgd = dp.updaters.SGD(LR)

    def outer_loss(net: Any, batch: Any, held_out: Any) -> Tensor:
        return loss(dp.adapt(loss, net, sgd, batch).model, held_out)

    functions = {False: outer_loss, True: dp.compile(outer_loss)}

    def ours(compile: bool = False) -> Params:
        return plain_grads(functions[compile](net, batch, held_out), params)

    def plain() -> Params:
        return plain_grads(subject.loss_at(plain_steps(subject, [batch]), held_out), params)

    return Comparison(ours, {"loop": plain})


def _recurrence(subject: Subject) -> tuple[Callable[..., Any], Tensor, Tensor]:
    """Return the step of a recurrent layer as wide as the model, its first state and its matrix."""
    width = max(param.shape[0] for param in subject.params.values())
    examples = len(subject.batch()[0])
    matrix = torch.randn(width, width, device=subject.device) / width**0.5

    def step(state: Tensor, _: None, matrix: Tensor) -> tuple[Tensor, Tensor]:
        state = torch.tanh(state @ matrix)
        return state, state.sum()

    return step, torch.randn(examples, width, device=subject.device), matrix


@job("unroll/tensor", compiles=True)
def unroll(subject: Subject) -> Comparison:
    step, start, matrix = _recurrence(subject)
    matrix.requires_grad_()

    def ours(**options: Any) -> Tensor:
        _, ys = dp.unroll(step, start, args=(matrix,), length=20, **options)
        return torch.autograd.grad(ys.sum(), matrix)[0]

    def plain() -> Tensor:
        state, ys = start, []
        for _ in range(20):
            state, y = step(state, None, matrix)
            ys.append(y)
        return torch.autograd.grad(torch.stack(ys).sum(), matrix)[0]

    return Comparison(ours, {"loop": plain})


def _gradient_at_each_step(subject: Subject, *, lazily: bool) -> Comparison:
    step, start, matrix = _recurrence(subject)
    gain = torch.ones((), device=subject.device)

    def scaled_step(state: Tensor, x: None, gain: Tensor) -> tuple[Tensor, Tensor]:
        return step(gain * state, x, matrix)

    def ours(**options: Any) -> Tensor:
        options |= {"args": (gain,), "length": 20, "wrt": "args"}
        if lazily:
            pairs = dp.iter_step_grads(scaled_step, start, **options)
            return torch.stack([grad for _, (grad,) in pairs])
        _, (grads,) = dp.step_grads(scaled_step, start, **options)
        return grads

    def rollout(gain: Tensor) -> Tensor:
        state, ys = start, []
        for _ in range(20):
            state, y = scaled_step(state, None, gain)
            ys.append(y)
        return torch.stack(ys)

    return Comparison(ours, {"jvp": lambda: torch.func.jvp(rollout, (gain,), (gain,))[1]})


job("step_grads/scalar", compiles=True)(functools.partial(_gradient_at_each_step, lazily=False))
job("iter_step_grads/scalar", compiles=True)(functools.partial(_gradient_at_each_step, lazily=True))


@job("tap/gradient")
def tap(subject: Subject) -> Comparison:
    net, params, batch = subject.net, subject.params, subject.batch()

    def tapped_loss(net: Any, batch: Any) -> Tensor:
        return subject.loss(lambda x: dp.tap(net(x), "output"), batch)

    def ours() -> tuple[Params, Tensor]:
        result = dp.gradient(tapped_loss, net, batch, taps=["output"])
        return result.grads, result.taps["output"][0].grad

    def plain() -> tuple[Params, Tensor]:
        output = net(batch[0])
        value = subject.loss(lambda _: output, batch)
        grads = plain_grads(value, params | {"output": output}, create_graph=True)
        return grads, grads.pop("output")

    return Comparison(ours, {"autograd": plain})


@job("Taps/module")
def taps(subject: Subject) -> Comparison:
    loss, batch = subject.loss, subject.batch()
    watched, hooked = copy.deepcopy(subject.net), copy.deepcopy(subject.net)
    names = [name for name, _ in watched.named_children()]
    watcher = dp.Taps(watched, names)
    outputs: list[Tensor] = []

    def keep(_module: Any, _inputs: Any, output: Tensor) -> None:
        output.retain_grad()
        outputs.append(output)

    for child in hooked.children():
        child.register_forward_hook(keep)

    def ours() -> list[Tensor]:
        watcher.clear()
        loss(watched, batch).backward()
        return [watcher[name][0].grad for name in names]

    def plain() -> list[Tensor]:
        outputs.clear()
        loss(hooked, batch).backward()
        return [output.grad for output in outputs]

    return Comparison(ours, {"hooks": plain})


@job("curvature/hessian-product")
def hessian_product(subject: Subject) -> Comparison:
    params, (x, y) = subject.params, subject.batch()
    vector = {name: torch.randn_like(param) for name, param in params.items()}
    hessian = dp.curvature(subject.loss, subject.net, (x[None], y[None]))

    def plain() -> Params:
        # torch's fused attention has no second derivative.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            value = subject.loss(subject.net, (x, y))
        grads = plain_grads(value, params, create_graph=True)
        products = torch.autograd.grad([*grads.values()], [*params.values()], [*vector.values()])
        return dict(zip(params, products, strict=True))

    return Comparison(functools.partial(hessian.matvec, vector), {"autograd": plain})
