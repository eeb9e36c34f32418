"""Many small models at once: a hypernetwork's, and a population's low-rank changes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

import diffparams as dp
from bench import models, peers
from bench.workload import Contender, Result, Run, Workload

Noise = Mapping[str, dp.LowRank]
SIGMA, LR = 0.02, 0.01


def hypernetwork(tasks: int, device: torch.device) -> Workload:
    net = models.mlp(1, 40, 40, 1).to(device)
    shapes = {name: param.shape for name, param in net.named_parameters()}
    sizes = [shape.numel() for shape in shapes.values()]
    hypernet = models.mlp(16, 64, sum(sizes)).to(device)
    codes = torch.randn(tasks, 16, device=device)
    x, y = torch.randn(2, tasks, 10, 1, device=device)
    model = dp.functional(net)

    def named(vectors: Tensor) -> dict[str, Tensor]:
        pieces = zip(shapes.items(), vectors.split(sizes, -1), strict=True)
        return {name: piece.unflatten(-1, shape) for (name, shape), piece in pieces}

    def loop(vectors: Tensor) -> Tensor:
        pairs = zip(vectors, x, strict=True)
        return torch.stack([functional_call(net, named(vector), own) for vector, own in pairs])

    def by_vmap(vectors: Tensor) -> Tensor:
        return torch.func.vmap(partial(functional_call, net))(named(vectors), x)

    def by_call(vectors: Tensor) -> Tensor:
        return model.unflatten(vectors)(x)

    def by_evaluate(vectors: Tensor) -> Tensor:
        return dp.evaluate(_forward, model.unflatten(vectors), x)

    def step(predict: Any) -> Result:
        F.mse_loss(predict(hypernet(codes)), y).backward()
        return peers.take_grads(hypernet)

    ways = {"loop": loop, "torch.func": by_vmap, "ours": by_call, "ours-evaluate": by_evaluate}
    contenders = {name: Contender(lambda way=way: partial(step, way)) for name, way in ways.items()}
    description = f"an MLP 16-64 makes a ReLU MLP 1-40-40-1, {tasks} tasks x 10 points, both passes"
    return Workload(description, contenders, baseline="torch.func")


def _forward(net: nn.Module, x: Tensor) -> Tensor:
    return net(x)


def _rank_one(net: nn.Module, count: int, generator: torch.Generator | None = None) -> Noise:
    """Changes of rank 1 to each matrix, whose entries have a deviation of 1."""
    noise = {}
    for name, weight in net.named_parameters():
        if weight.ndim == 2:
            draw = partial(torch.randn, device=weight.device, generator=generator)
            noise[name] = dp.LowRank(draw(count, len(weight), 1), draw(count, 1, weight.shape[1]))
    return noise


def _scaled(noise: Noise, scale: float) -> Noise:
    return {name: dp.LowRank(scale * change.left, change.right) for name, change in noise.items()}


def _one_by_one(net: nn.Module, noise: Noise, x: Tensor) -> Tensor:
    """Each member's output on its row of `x`, from its formed weights."""
    outputs = []
    for index, own in enumerate(x):
        weights = {
            name: net.get_parameter(name).addmm(change.left[index], change.right[index])
            for name, change in noise.items()
        }
        outputs.append(functional_call(net, weights, own))
    return torch.stack(outputs)


def population(device: torch.device) -> Workload:
    net = models.mlp(784, 128, 128, 10).to(device).requires_grad_(False)
    noise = _scaled(_rank_one(net, 256), SIGMA)
    x = torch.randn(256, 16, 784, device=device)
    model = dp.functional(net)

    def by_hand() -> Tensor:
        hidden = x
        for name, layer in net.named_children():
            change = noise.get(f"{name}.weight")
            if change is None:
                hidden = layer(hidden)
            else:
                hidden = layer(hidden).addcmul_(hidden @ change.right.mT, change.left.mT)
        return hidden

    def contender(run: Run, **options: Any) -> Contender:
        return Contender(lambda: run, lambda logits: {"logits": logits}, **options)

    contenders = {
        "loop": contender(partial(_one_by_one, net, noise, x)),
        "inference": contender(
            partial(net, x),
            expect=lambda _: {"logits": _one_by_one(net, {}, x)},
            note="one model on all rows",
        ),
        "by-hand": contender(by_hand),
        "ours": contender(lambda: model.add(noise)(x)),
        "ours-evaluate": contender(lambda: dp.evaluate(_forward, model.add(noise), x)),
        "ours-compiled": contender(
            lambda: dp.evaluate(_forward, model.add(noise), x, compile=True)
        ),
    }
    description = "256 changes of rank 1 to a ReLU MLP 784-128-128-10, 16 rows each"
    return Workload(description, contenders, baseline="inference")


def evolution(device: torch.device) -> Workload:
    pairs = 256
    net = models.mlp(784, 128, 128, 10).to(device).requires_grad_(False)
    x, y = torch.randn(128, 784, device=device), torch.randint(10, (128,), device=device)
    model = dp.functional(net)
    generator = torch.Generator(device)

    def generation(score: Any) -> Result:
        noise = _rank_one(net, pairs, generator.manual_seed(0))
        above, below = score(_scaled(noise, SIGMA)), score(_scaled(noise, -SIGMA))
        shares = (below - above) * LR / (2 * SIGMA * pairs)
        steps = {
            name: (change.left[:, :, 0].T * shares) @ change.right[:, 0]
            for name, change in noise.items()
        }
        return steps | {"mean loss": (above + below).mean() / 2}

    def loop(changes: Noise) -> Tensor:
        outputs = _one_by_one(net, changes, x.expand(pairs, -1, -1))
        return torch.stack([F.cross_entropy(output, y) for output in outputs])

    def ours(changes: Noise, compile: bool = False) -> Tensor:
        batch = dp.shared((x, y))
        return dp.evaluate(models.cross_entropy, model.add(changes), batch, compile=compile)

    contenders = {
        "loop": Contender(lambda: partial(generation, loop)),
        "evosax": Contender(
            partial(_evosax_generation, net, (x, y), 2 * pairs),
            read=lambda result: {"mean loss": torch.tensor(float(result[1]))},
            expect=lambda result: {"mean loss": result["mean loss"]},
            tolerance=0.02,
            note="dense noise of the same deviation, so only the mean loss can be compared",
        ),
        "ours": Contender(lambda: partial(generation, ours)),
        "ours-compiled": Contender(lambda: partial(generation, partial(ours, compile=True))),
    }
    description = f"one generation, {pairs} antithetic pairs, ReLU MLP 784-128-128-10, 128 rows"
    return Workload(description, contenders, baseline="evosax")


def _evosax_generation(net: nn.Module, batch: models.Batch, size: int) -> Run:
    import jax
    import optax
    from evosax.algorithms import Open_ES

    from bench import jax_twin

    loss, weights = jax_twin.problem(models.cross_entropy, net, transposed=False)
    strategy = Open_ES(
        size, weights, optimizer=optax.sgd(LR), std_schedule=optax.constant_schedule(SIGMA)
    )
    options = strategy.default_params

    def generation(key: Any, state: Any, batch: Any) -> Any:
        members, state = strategy.ask(key, state, options)
        losses = jax.vmap(loss, (0, None))(members, batch)
        state, _ = strategy.tell(key, members, losses, state, options)
        return state.mean, losses.mean()

    key = jax.random.key(0)
    state = strategy.init(key, weights, options)
    return jax_twin.jitted(generation, key, state, jax_twin.batch(net, batch))


WORKLOADS = {
    "hypernet": partial(hypernetwork, 32),
    "hypernet-many": partial(hypernetwork, 256),
    "population": population,
    "evolution": evolution,
}
