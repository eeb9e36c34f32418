"""`adapt` of a stack: a sweep of optimiser settings, and a test-time-training layer."""

from __future__ import annotations

import copy
import itertools
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diffparams as dp
from bench import peers
from bench.models import cross_entropy, mlp
from bench.workload import Contender, Result, Run, Workload


def sweep(widths: tuple[int, ...], steps: int, device: torch.device) -> Workload:
    net = mlp(*widths, activation=nn.Tanh).to(device)
    rates = torch.logspace(-4, -2, 8).tolist()
    settings = list(itertools.product(rates, (0.0, 0.01, 0.1, 1.0)))
    x = torch.randn(steps, 32, widths[0], device=device)
    y = x[..., : widths[-1]].argmax(-1)

    def loop() -> Result:
        curves = []
        for lr, weight_decay in settings:
            worker = copy.deepcopy(net)
            adamw = torch.optim.AdamW(
                worker.parameters(), lr, weight_decay=weight_decay, fused=True
            )
            for batch in zip(x, y, strict=True):
                value = cross_entropy(worker, batch)
                value.backward()
                adamw.step()
                adamw.zero_grad()
                curves.append(value.detach())
        return {"losses": torch.stack(curves).view(len(settings), steps)}

    def ours(**options: Any) -> Run:
        updaters = dp.stack([dp.updaters.AdamW(lr, weight_decay=wd) for lr, wd in settings])
        batches = dp.shared(dp.per_step((x, y)))

        @torch.no_grad()
        def run() -> Result:
            return {"losses": dp.adapt(cross_entropy, net, updaters, batches, **options).losses}

        return run

    def with_jax(*, transposed: bool, vectorised: bool) -> Run:
        import jax
        import optax

        from bench import jax_twin

        loss, start = jax_twin.problem(cross_entropy, net, transposed=transposed)

        def train(start: Any, batches: Any, setting: Any) -> Any:
            adamw = optax.adamw(setting[0], weight_decay=setting[1])

            def step(carry: Any, batch: Any) -> Any:
                params, state = carry
                value, grads = jax.value_and_grad(loss)(params, batch)
                updates, state = adamw.update(grads, state, params)
                return (optax.apply_updates(params, updates), state), value

            return jax.lax.scan(step, (start, adamw.init(start)), batches)[1]

        def train_all(start: Any, batches: Any, table: Any) -> Any:
            train_one = partial(train, start, batches)
            if vectorised:
                return {"losses": jax.vmap(train_one)(table)}
            return {"losses": jax.lax.map(train_one, table)}

        table = jax_twin.array(torch.tensor(settings))
        return jax_twin.jitted(train_all, start, jax_twin.batch(net, (x, y)), table)

    contenders = {
        "loop": Contender(lambda: loop),
        "ours": Contender(ours),
        "ours-compiled": Contender(partial(ours, compile=True)),
    }
    forms = {"jax": (False, True), "jax-out-in": (True, True), "jax-map": (False, False)}
    for name, (transposed, vectorised) in forms.items():
        build = partial(with_jax, transposed=transposed, vectorised=vectorised)
        # The result has no weights, and so no layout to undo.
        contenders[name] = peers.jax_contender(nn.Identity(), build)
    shape = "-".join(map(str, widths))
    return Workload(f"32 settings of AdamW, MLP {shape}, {steps} steps of 32 examples", contenders)


def test_time_training(width: int, sequences: int, length: int, device: torch.device) -> Workload:
    chunk_size, rate = 16, 0.5
    memory = nn.Linear(width, width, bias=False, device=device)
    shape = (sequences, length // chunk_size, chunk_size, width)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for _ in range(3)]

    def both_passes(outputs: Tensor) -> Result:
        grads = torch.autograd.grad(outputs.square().mean(), [memory.weight, *inputs])
        return dict(zip(("weight", "keys", "values", "queries"), grads, strict=True))

    def by_hand() -> Result:
        weights = memory.weight.T.expand(sequences, -1, -1)
        outputs = []
        for keys, values, queries in zip(*(tensor.unbind(1) for tensor in inputs), strict=True):
            outputs.append(torch.bmm(queries, weights))
            errors = torch.baddbmm(values, keys, weights, beta=-1)
            weights = torch.baddbmm(weights, keys.mT, errors, alpha=-2 * rate / chunk_size / width)
        return both_passes(torch.stack(outputs, 1))

    def reconstruct(memory: nn.Module, chunk: list[Tensor]) -> tuple[Tensor, Tensor]:
        keys, values, queries = chunk
        return F.mse_loss(memory(keys), values), memory(queries)

    sgd = dp.updaters.SGD(rate)

    def ours(**options: Any) -> Result:
        memories = dp.stack([memory] * sequences)
        adapted = dp.adapt(reconstruct, memories, sgd, dp.per_step(inputs), has_aux=True, **options)
        return both_passes(adapted.aux)

    runs = {"by-hand": by_hand, "ours": ours, "ours-compiled": partial(ours, compile=True)}
    contenders = {name: Contender(lambda run=run: run) for name, run in runs.items()}
    description = (
        f"a linear layer of {width} trained in chunks of {chunk_size}, {sequences} x {length} "
        "tokens, both passes"
    )
    return Workload(description, contenders, reference="by-hand", baseline="by-hand")


WORKLOADS = {
    "sweep": partial(sweep, (20, 32, 32, 10), 100),
    "sweep-wide": partial(sweep, (784, 128, 10), 20),
    "ttt": partial(test_time_training, 128, 8, 256),
    "ttt-narrow": partial(test_time_training, 32, 32, 1024),
}
