"""Independent references: plain autograd, torch.optim and finite differences. No diffparams."""

import copy

import torch


def trainable(module):
    return {name: p for name, p in module.named_parameters() if p.requires_grad}


def flat(tensors):
    tensors = tensors.values() if isinstance(tensors, dict) else tensors
    return torch.cat([t.reshape(-1) for t in tensors])


def plain_gradient(loss, module, batch, *args):
    """`(loss, grads, module)` from `backward()` on a deep copy, which holds the new buffers."""
    net = copy.deepcopy(module)
    net.zero_grad()
    value = loss(net, batch, *args)
    value.backward()
    params = trainable(net).items()
    grads = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in params}
    return value.detach(), grads, net


def plain_client_grads(loss, modules, batches, *args):
    """`(losses, grads)` stacked over the clients; `modules` is one module, or one per client."""
    modules = modules if isinstance(modules, list) else [modules] * len(batches)
    rows = [plain_gradient(loss, m, b, *args) for m, b in zip(modules, batches, strict=True)]
    grads = {name: torch.stack([row[1][name] for row in rows]) for name in rows[0][1]}
    return torch.stack([row[0] for row in rows]), grads


def plain_training(loss, module, make_optimizer, batches, *args):
    """`(module, losses)` after one `torch.optim` step per batch, on a deep copy."""
    net = copy.deepcopy(module)
    optimizer = make_optimizer(trainable(net).values())
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        value = loss(net, batch, *args)
        value.backward()
        optimizer.step()
        losses.append(value.detach())
    return net, torch.stack(losses)


def plain_maml_losses(loss, module, make_optimizer, supports, queries, steps):
    """Each task's query loss after `steps` ordinary training steps on its support set."""
    nets = [plain_training(loss, module, make_optimizer, [s] * steps)[0] for s in supports]
    return torch.stack([loss(net, q).detach() for net, q in zip(nets, queries, strict=True)])


def random_direction(tensors, seed=0):
    rng = torch.Generator().manual_seed(seed)
    return [torch.randn(t.shape, generator=rng, dtype=t.dtype, device="cpu").to(t) for t in tensors]


def finite_difference(fn, tensors, direction, step=1e-6):
    """The derivative of `fn()` as the float64 `tensors` move along `direction`, in place."""
    originals = [t.detach().clone() for t in tensors]

    def at(distance):
        with torch.no_grad():
            for tensor, original, way in zip(tensors, originals, direction, strict=True):
                tensor.copy_(original + distance * way)
        return fn().detach() if distance else None

    slope = (at(step) - at(-step)) / (2 * step)
    at(0)
    return slope


def assert_gradient(value, oracle, tensors, *, rtol=1e-6, atol=1e-8):
    """Autograd's derivative of the scalar `value` by `tensors` is that of the function `oracle`."""
    tensors = list(tensors)
    grads = torch.autograd.grad(value, tensors, materialize_grads=True)
    direction = random_direction(tensors)
    expected = finite_difference(oracle, tensors, direction)
    assert expected != 0, "the oracle does not depend on these tensors"
    torch.testing.assert_close(flat(grads) @ flat(direction), expected, rtol=rtol, atol=atol)


def assert_stored_gradient(oracle, tensors, *, rtol=1e-6, atol=1e-8):
    """The `.grad` that a backward pass has left on `tensors` is that of the function `oracle`."""
    tensors = list(tensors)
    linear = sum((tensor * tensor.grad).sum() for tensor in tensors)
    assert_gradient(linear, oracle, tensors, rtol=rtol, atol=atol)


def peak_bytes(run):
    """The most bytes that the CPU tensors made by `run()` hold at once."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()
