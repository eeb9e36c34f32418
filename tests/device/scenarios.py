"""Each way to use the library, as `build(to, size, compile) -> run`.

`to` moves a tensor or a module from the CPU to the device. `size` multiplies the number of steps,
clients and chunks. `run()` returns a pytree of tensors.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import diffparams as dp
from tests.updaters.cases import TABLE


def loss(net, batch):
    x, y = batch
    return F.cross_entropy(net(x), y)


def network(to):
    return to(nn.Linear(3, 2).double())


def batch(to, *shape):
    return to(torch.randn(*shape, 3).double()), to(torch.randint(2, shape))


def scalar(to, value):
    return to(torch.tensor(value).double()).requires_grad_()


def stacked(to, size):
    return batch(to, 4 * size, 3)


def ragged(to, size, *, separable=False):
    """Clients of one shape are not neighbours."""
    return dp.clients([batch(to, n) for n in (3, 2) * 2 * size], separable=separable)


class Lazy:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def lazy(to, size):
    return dp.clients(Lazy([batch(to, n) for n in (3, 2) * 2 * size]))


def own_steps(to, size):
    return dp.clients([dp.per_step(batch(to, n * size, 2)) for n in (2, 1) * 2 * size])


LAYOUTS = {
    "stacked": stacked,
    "ragged": ragged,
    "separable": partial(ragged, separable=True),
    "lazy": lazy,
}


def weights(size):
    return [0.0, 1.0, 2.0, 3.0] * size


def client_grads(layout, to, size, compile, *, own_models=False, **options):
    net = dp.stack([network(to) for _ in range(4 * size)]) if own_models else network(to)
    data = layout(to, size)

    def run():
        found = dp.client_grads(loss, net, data, chunk_size=2, compile=compile, **options)
        taps = [call.grad for calls in found.taps.values() for call in calls]
        mean = found.mean(weights=weights(size), clip=0.5)
        return found.flat(), found.losses, found.cosine(), mean, taps

    return run


def client_stats(layout, to, size, compile):
    net, data = network(to), layout(to, size)
    options = {"weights": weights(size), "clip": 0.5, "gram": True, "chunk_size": 2}
    return lambda: dp.client_stats(loss, net, data, compile=compile, **options)


def directions(to):
    return {"weight": to(torch.randn(2, 2, 3).double()), "bias": to(torch.randn(2, 2).double())}


def features(to, size, compile):
    net, data = network(to), ragged(to, size)
    options = {"dot": directions(to), "sketch": dp.Sketch(4), "clip": {"weight": 0.5, "bias": 1}}
    options |= {"per_parameter": True, "squares": True, "chunk_size": 2, "compile": compile}
    return lambda: dp.client_stats(loss, net, data, **options)


def curvature(kind, to, size, compile):
    net, data, vectors = network(to), stacked(to, size), directions(to)

    def run():
        matrix = dp.curvature(loss, net, data, kind=kind, chunk_size=2)
        return matrix.matvec(vectors), matrix.solve(vectors, damping=1, max_iter=2, tol=0)

    return run


def study(to, size, compile):
    net, local = network(to), {"bias": to(torch.randn(4 * size, 2).double())}
    own = [[batch(to, n) for n in sizes] for sizes in ((3, 2), (3, 3, 1)) * 2 * size]
    options = {"local": local, "clip": 0.1, "nonfinite": "drop", "chunk_size": 2}
    data, sgd, held_out = (
        dp.clients(list(map(dp.steps, own))),
        dp.updaters.SGD(0.1),
        stacked(to, size),
    )

    def run():
        done = dp.federated_round(loss, net, sgd, data, compile=compile, **options)
        return done, dp.evaluate(loss, done.model, held_out, local=done.local, chunk_size=2)

    return run


def federated_round(layout, to, size, compile, *, momentum=0.0, **options):
    net, data, sgd = network(to), layout(to, size), dp.updaters.SGD(0.1, momentum)
    options |= {"weights": weights(size), "chunk_size": 2, "compile": compile}
    options |= {} if layout is own_steps else {"steps": 1 + size}
    return lambda: dp.federated_round(loss, net, sgd, data, **options)


def maml(to, size, compile, **options):
    net, support, query = network(to), stacked(to, size), stacked(to, size)
    sgd = dp.updaters.SGD(0.1)
    options = {"steps": 1 + size, "chunk_size": 2, "compile": compile} | options

    def run():
        tasks = dp.maml(loss, net, sgd, support, query, **options)
        grads = torch.autograd.grad(tasks.losses.mean(), net.weight)
        return tasks.losses, grads, tasks.adapted.record

    return run


def adapt(make_updater, to, size, compile, **options):
    net, data = to(nn.Linear(3, 2, bias=False).double()), batch(to, 2 * size, 3)
    updater = to(make_updater(net))

    def run():
        adapted = dp.adapt(loss, net, updater, dp.per_step(data), compile=compile, **options)
        wanted = [net.weight, *updater.parameters()]
        return adapted, torch.autograd.grad(adapted.losses.sum(), wanted, allow_unused=True)

    return run


def contraction(carry, _, rate):
    carry = (rate * carry).cos()
    return carry, carry.sum()


def unroll(method, to, size, compile):
    start, rate = to(torch.rand(2).double()), scalar(to, 0.01)
    options = {"args": (rate,), "length": 4 * size**2, "method": method, "compile": compile}

    def run():
        last, _ = dp.unroll(contraction, start, **options)
        return last, torch.autograd.grad(last.sum(), rate)

    return run


def step_grads(verb, wrt, to, size, compile):
    start, rate = to(torch.rand(2).double()), scalar(to, 0.5)
    options = {"args": (rate,), "length": 3 * size, "wrt": wrt, "compile": compile}
    return lambda: list(verb(contraction, start, **options))


def pes(to, size, compile):
    start, rate = to(torch.rand(2).double()), scalar(to, 0.5)
    estimator = dp.PES(contraction, start, args=(rate,), particles=4, sigma=0.1, compile=compile)
    return lambda: [estimator.advance(length=2) for _ in range(size)]


def taps(to, size, compile):
    net, data = to(nn.Sequential(nn.Linear(3, 2)).double()), batch(to, 3)

    def run():
        with dp.Taps(net, ["0", "0.weight"]) as found:
            for _ in range(size):
                loss(net, data).backward()
        return [(call.value, call.grad) for name in found for call in found[name]]

    return run


def gradient(to, size, compile):
    net, data = network(to), batch(to, 3)
    fn = dp.compile(dp.gradient) if compile else dp.gradient

    def run():
        found = [fn(loss, net, data).grads for _ in range(size)]
        dp.accumulate(net, dp.detach(found[0]))
        return found, net.weight.grad

    return run


def kfac(fisher, to, size, compile):
    """A step waits once, to refuse what is not finite; more layers and batches add nothing."""
    net = to(nn.Sequential(*(nn.Linear(3, 3) for _ in range(size))).double())
    data, optimizer = batch(to, 4), dp.KFAC(net, 0.1, fisher=fisher, update_every=1)

    def run():
        optimizer.zero_grad()
        for _ in range(size):
            loss(net, data).backward()
        optimizer.step()
        return [param.detach().clone() for param in net.parameters()]

    return run


def scheduled(net):
    table = net.weight.new_full((9,), 0.1)
    return dp.updaters.Adam(lambda step: table[step], weight_decay=lambda step: 0.1 / (1 + step))


UPDATERS = {
    **{n: lambda _, n=n, h=h: getattr(dp.updaters, n)(**h) for n, (h, _) in TABLE.items()},
    "scheduled": scheduled,
    "constant-schedule": lambda net: dp.updaters.Adafactor(lambda step: 0.1),
    "mapped": lambda net: dp.updaters.Rprop({"weight": 0.1}),
    "learned-rate": lambda net: dp.updaters.Adam(nn.Parameter(torch.tensor(0.1))),
    "Clip": lambda net: dp.updaters.Clip(dp.updaters.SGD(0.1), 0.1),
    "MetaSGD": lambda net: dp.updaters.MetaSGD(dict(net.named_parameters())),
    "LSTM": lambda net: dp.updaters.LSTM(2, num_layers=1).double(),
    "MLP": lambda net: dp.updaters.MLP(2, num_layers=1).double(),
}
METHODS = {
    "Reverse": dp.methods.Reverse(),
    "Checkpoint": dp.methods.Checkpoint(),
    "Checkpoint-slots": dp.methods.Checkpoint(2),
    "Truncate": dp.methods.Truncate(2),
    "Forward": dp.methods.Forward(),
    "Implicit": dp.methods.Implicit(),
}
SCENARIOS = {
    **{f"client_grads-{n}": partial(client_grads, layout) for n, layout in LAYOUTS.items()},
    "client_grads-own-models": partial(client_grads, ragged, own_models=True),
    "client_grads-graph": partial(client_grads, ragged, create_graph=True),
    "client_grads-taps": partial(client_grads, stacked, taps=["weight"]),
    **{f"client_stats-{n}": partial(client_stats, layout) for n, layout in LAYOUTS.items()},
    **{f"round-{n}": partial(federated_round, layout) for n, layout in LAYOUTS.items()},
    "client_stats-features": features,
    **{f"curvature-{k}": partial(curvature, k) for k in ("hessian", "fisher", "kfac", "ekfac")},
    "round-study": study,
    "round-own-steps": partial(federated_round, own_steps),
    "round-kept": partial(federated_round, ragged, momentum=0.9, keep_clients=True),
    "round-graph": partial(federated_round, ragged, proximal=0.1, create_graph=True),
    "maml": maml,
    "maml-record": partial(maml, record=True),
    "maml-Checkpoint": partial(maml, method=dp.methods.Checkpoint(), chunk_size=None),
    **{f"adapt-{name}": partial(adapt, make) for name, make in UPDATERS.items()},
    **{f"unroll-{name}": partial(unroll, method) for name, method in METHODS.items()},
    **{f"step_grads-{wrt}": partial(step_grads, dp.step_grads, wrt) for wrt in ("carry", "args")},
    "iter_step_grads": partial(step_grads, dp.iter_step_grads, "args"),
    "PES": pes,
    "gradient": gradient,
    "Taps": taps,
    **{f"KFAC-{fisher}": partial(kfac, fisher) for fisher in ("empirical", "sampled")},
}
RANDOM = {"PES", "KFAC-sampled"}
"""Their results depend on the device's generator."""
NEVER_COMPILED = {
    "Taps",
    "KFAC-empirical",
    "KFAC-sampled",
    *(n for n in SCENARIOS if "curvature" in n),
}
