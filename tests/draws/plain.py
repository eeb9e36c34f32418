"""What each verb means, as a loop of plain autograd over the clients. No diffparams.

Each verb takes a `Case` and its tensors, and returns the same tree as its namesake in `calls.py`.
"""

import collections
import copy
import hashlib
from typing import NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map

from tests.draws.cases import Pieces

SKETCH_SIZE = 7
SKETCH_SEED = 3
STEPS_IN_STATE = 2
"""A state that is given has taken so many steps."""


class Client(NamedTuple):
    index: int
    params: dict
    buffers: dict
    batches: list
    args: tuple


class Pass(NamedTuple):
    loss: torch.Tensor
    aux: object
    buffers: dict
    grads: dict | None = None


class Trained(NamedTuple):
    params: dict
    buffers: dict
    losses: torch.Tensor
    aux: object
    record: dict | None


class LossModule(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.net = copy.deepcopy(case.model.net)
        self.loss = case.loss
        for module in self.net.modules():
            # A recomputation would not see the tensors of `functional_call`.
            module.checkpointed = False

    def forward(self, *inputs):
        return self.loss(self.net, *inputs)


def stack(trees):
    return tree_map(lambda *own: None if own[0] is None else torch.stack(own), *trees)


def norm(tensors):
    squares = sum((tensor.square().sum() for tensor in tensors), torch.zeros((), dtype=float))
    return squares.sqrt() if squares > 0 else squares


def clip_factor(size, bound):
    return bound / size if bound is not None and size > bound else torch.ones_like(size)


def own_change(change, shape, index):
    """Return the tensor that a `change`, which may have a row for each client, stands for."""
    if len(change) == 2:
        product = change[0] @ change[1]
        return (product[index] if product.ndim == 3 else product).reshape(shape)
    return change[0][index] if change[0].ndim > len(shape) else change[0]


def clients(case, tensors):
    for index in range(case.count):
        member = index if case.stacked_model else 0
        local = {name: rows[index] for name, rows in tensors.get("local", {}).items()}
        params = dict(tensors["params"][member])
        for name, change in tensors.get("changes", {}).items():
            params[name] = params[name] + own_change(change, params[name].shape, index)
        batches = tensors["data"][0 if case.form == "shared" else index]
        own_args = tensors["client_args"]
        if not case.shared_client_args:
            own_args = [rows[index] for rows in own_args]
        yield Client(
            index=index,
            params={k: local.get(k, t) for k, t in params.items()},
            buffers={k: local.get(k, t) for k, t in tensors["buffers"][member].items()},
            batches=batches * case.steps if case.time == "same" else batches,
            args=(*tensors["args"], *own_args),
        )


def forward(case, params, buffers, batch, args):
    if isinstance(batch, Pieces):
        total, aux = 0, []
        for piece, weight in zip(batch.batches, case.piece_weights, strict=True):
            own = forward(case, params, buffers, piece, args)
            total = total + own.loss * weight / sum(case.piece_weights)
            buffers = own.buffers
            aux.append(own.aux)
        return Pass(total, aux if case.has_aux else None, buffers)

    state = {f"net.{name}": param for name, param in params.items()}
    state |= {f"net.{name}": buffer.clone() for name, buffer in buffers.items()}
    output = torch.func.functional_call(LossModule(case), state, (batch, *args))
    loss, aux = output if case.has_aux else (output, None)
    return Pass(loss, aux, {name: state[f"net.{name}"].detach() for name in buffers})


def as_variables(case, params):
    """Return copies of the chosen parameters, by which a gradient is a partial one."""
    copies = {name: params[name].clone() for name in case.chosen}
    return {k: own if own.requires_grad else own.requires_grad_() for k, own in copies.items()}


def used_gradients(case, loss, variables):
    grads = torch.autograd.grad(
        loss,
        list(variables.values()),
        create_graph=not case.first_order,
        retain_graph=True,
        allow_unused=True,
    )
    return {name: grad for name, grad in zip(variables, grads, strict=True) if grad is not None}


def backward(case, params, buffers, batch, args):
    """Return a `Pass` with the gradients of the parameters that the loss uses."""
    variables = as_variables(case, params)
    result = forward(case, params | variables, buffers, batch, args)
    return result._replace(grads=used_gradients(case, result.loss, variables))


def with_zeros(case, grads, params):
    return {name: grads.get(name, torch.zeros_like(params[name])) for name in case.chosen}


def client_passes(case, tensors):
    """Return one `Pass` whose tensors have a row for each healthy client."""
    passes = []
    for client in clients(case, tensors):
        if client.index == case.sick_client:
            continue
        own = backward(case, client.params, client.buffers, client.batches[0], client.args)
        passes.append(own._replace(grads=with_zeros(case, own.grads, client.params)))
    return stack(passes)


def client_weights(case, tensors):
    return tensors.get("weights", torch.ones(case.count, dtype=float))[case.healthy]


def norms_and_sum(grads, weights, clip):
    norms = [norm(grad[index] for grad in grads.values()) for index in range(len(weights))]
    factors = weights * torch.stack([clip_factor(size, clip) for size in norms])
    return torch.stack(norms), {name: torch.tensordot(factors, g, 1) for name, g in grads.items()}


def rows_of(tensors, count):
    return torch.cat([tensor.reshape(count, -1) for tensor in tensors.values()], 1)


def query_shape(case, vectors):
    """Return the leading axes of a dict of directions: none, or one."""
    name = next(iter(vectors))
    return vectors[name].shape[: vectors[name].ndim - case.model.net.get_parameter(name).ndim]


def dots(case, grads, vectors):
    shape = query_shape(case, vectors)
    products = rows_of(grads, len(case.healthy)) @ rows_of(vectors, shape.numel()).T
    return products.reshape(-1, *shape)


def sketch(grads, count):
    """Each entry is added to the sum of its row's and its column's bucket, with both signs."""

    def buckets_and_signs(side, name, size):
        digest = hashlib.shake_128(f"{SKETCH_SEED} {side} {name}".encode()).digest(8 * size)
        words = [int.from_bytes(digest[at : at + 8], "little") for at in range(0, 8 * size, 8)]
        buckets = torch.tensor([word // 2 % SKETCH_SIZE for word in words])
        return buckets, torch.tensor([1 - 2 * (word % 2) for word in words])

    total = torch.zeros(count, SKETCH_SIZE, dtype=float)
    for name, grad in grads.items():
        matrices = grad.reshape(count, grad.shape[1] if grad.ndim > 2 else 1, -1)
        row_buckets, row_signs = buckets_and_signs("rows", name, matrices.shape[1])
        column_buckets, column_signs = buckets_and_signs("columns", name, matrices.shape[2])
        buckets = (row_buckets[:, None] + column_buckets) % SKETCH_SIZE
        signed = matrices * row_signs[:, None] * column_signs
        total = total.index_add(1, buckets.flatten(), signed.flatten(1))
    return total


def update(case, lr, param, grad, state):
    """Return the parameter after one step, and advance its `state`."""
    state["step"] += 1
    if case.rule == "sgd":
        return param - lr * grad
    if case.rule == "momentum":
        state["first"] = 0.8 * state["first"] + grad
        return param - lr * state["first"]
    if case.rule == "nesterov":
        grad = grad + 0.05 * param
        state["first"] = 0.8 * state["first"] + grad
        return param - lr * (grad + 0.8 * state["first"])
    state["first"] = 0.9 * state["first"] + 0.1 * grad
    state["second"] = 0.999 * state["second"] + 0.001 * grad**2
    mean = state["first"] / (1 - 0.9 ** state["step"])
    spread = (state["second"] / (1 - 0.999 ** state["step"]) + 0.01).sqrt()
    return param * (1 - 0.1 * lr) - lr * mean / (spread + 1e-8)


def learning_rate(case, tensors, client, step):
    if case.schedule:
        return 0.1 * 0.5**step
    if case.stacked_updater:
        return tensors["lr"][client.index]
    return tensors.get("lr", 0.1)


def train(case, tensors, client):
    states = collections.defaultdict(lambda: {"step": 0, "first": 0, "second": 0})
    for name, moment in tensors.get("state", {}).items():
        moment = moment[client.index] if case.stacked_state else moment
        states[name] = {"step": STEPS_IN_STATE, "first": moment, "second": moment**2}

    params, buffers, losses, aux, record = client.params, client.buffers, [], [], []
    for batch in client.batches:
        loss, own_aux, buffers, grads = backward(case, params, buffers, batch, client.args)
        if case.proximal:
            grads = with_zeros(case, grads, params)
            for name in grads:
                drift = params[name] - client.params[name]
                loss = loss + case.proximal / 2 * drift.square().sum()
                pull = case.proximal * (drift.detach() if case.first_order else drift)
                grads[name] = grads[name] + pull
        measured = {"grad_norm": with_zeros(case, grads, params), "weight_norm": params}
        if case.max_norm:
            factor = (case.max_norm / (norm(grads.values()) + 1e-6)).clamp(max=1)
            grads = {name: factor * grad for name, grad in grads.items()}
        params = dict(params)
        for name, grad in grads.items():
            lr = learning_rate(case, tensors, client, states[name]["step"])
            if case.slower_biases and name.endswith("bias"):
                lr = lr / 2
            params[name] = update(case, lr, params[name], grad, states[name])
        losses.append(loss)
        aux.append(own_aux)
        measured["update_norm"] = {k: params[k] - measured["weight_norm"][k] for k in params}
        record.append(
            {
                field: {k: own[k].detach().norm() for k in case.chosen}
                for field, own in measured.items()
            }
        )
    record = stack(record) if "record" in case.options else None
    return Trained(params, buffers, torch.stack(losses), stack(aux), record)


def squash(update, *client_args):
    """The `transform` of a round."""
    factor = client_args[0].mean() if client_args else 1
    sent = {name: factor * (5 * change).tanh() / 5 for name, change in update.items()}
    return sent, sum((change.sum() for change in update.values()), torch.zeros((), dtype=float))


def one_or_all(case, rows):
    return rows[0] if case.form == "single" else stack(rows)


def forward_passes(case, tensors):
    return [
        forward(case, client.params, client.buffers, client.batches[0], client.args)
        for client in clients(case, tensors)
    ]


def run(case, tensors):
    return one_or_all(case, forward_passes(case, tensors))._asdict()


def gradient(case, tensors):
    passes = client_passes(case, tensors)
    return tree_map(lambda rows: None if rows is None else rows[0], passes._asdict())


def jacobian(case, tensors):
    (client,) = clients(case, tensors)
    variables = as_variables(case, client.params)
    params = client.params | variables
    losses = forward(case, params, client.buffers, client.batches[0], client.args).loss
    rows = [with_zeros(case, used_gradients(case, loss, variables), params) for loss in losses]
    return {"losses": losses, "grads": stack(rows)}


def client_grads(case, tensors):
    passes = client_passes(case, tensors)
    norms, total = norms_and_sum(passes.grads, client_weights(case, tensors), tensors.get("clip"))
    return passes._asdict() | {"norms": norms, "sum": total}


def client_stats(case, tensors):
    losses, aux, _, grads = client_passes(case, tensors)
    weights, clip = client_weights(case, tensors), tensors.get("clip")
    norms, total = norms_and_sum(grads, weights, clip)
    apart = {name: norms_and_sum({name: grad}, weights, clip) for name, grad in grads.items()}
    if case.clip_each:
        total = {name: own_sum[name] for name, (_, own_sum) in apart.items()}

    results = {"losses": losses, "aux": aux, "norms": norms, "sum": total}
    if "gram" in case.statistics:
        results["gram"] = rows_of(grads, len(case.healthy)) @ rows_of(grads, len(case.healthy)).T
    if "per_parameter" in case.statistics:
        results["parameter_norms"] = {name: own_norms for name, (own_norms, _) in apart.items()}
    if "squares" in case.statistics:
        results["squares"] = {k: torch.tensordot(weights, g**2, 1) for k, g in grads.items()}
    if "dot" in case.statistics:
        results["dots"] = dots(case, grads, tensors["vectors"])
    if "sketch" in case.statistics:
        results["sketch"] = sketch(grads, len(case.healthy))
    return results


def evaluate(case, tensors):
    losses, aux, _, _ = stack(forward_passes(case, tensors))
    return {"losses": losses, "aux": aux}


def curvature(case, tensors):
    leaves = {name: param.detach().requires_grad_() for name, param in tensors["params"][0].items()}
    grads = client_passes(case, tensors | {"params": [leaves]}).grads
    shape = query_shape(case, tensors["vectors"])
    params = [leaves[name] for name in grads]
    products = []
    for slopes in dots(case, grads, tensors["vectors"]).reshape(case.count, -1).T:
        if case.kind == "fisher":
            product = [torch.tensordot(slopes, grad, 1) / case.count for grad in grads.values()]
        else:
            mean = slopes.mean()
            product = torch.autograd.grad(mean, params, retain_graph=True, materialize_grads=True)
        products.append(dict(zip(grads, product, strict=True)))
    return stack(products) if shape else products[0]


def adapt(case, tensors):
    rows = [train(case, tensors, client)._asdict() for client in clients(case, tensors)]
    return one_or_all(case, rows)


def maml(case, tensors):
    rows = []
    for client in clients(case, tensors):
        query = tensors["query"][0 if case.form == "shared" else client.index]
        trained = train(case, tensors, client)
        loss, aux, _, _ = forward(case, trained.params, trained.buffers, query, client.args)
        rows.append({"losses": loss, "aux": aux, "support losses": trained.losses})
        rows[-1]["record"] = trained.record
        if not case.backward:
            rows[-1] |= {"params": trained.params, "buffers": trained.buffers}
    return stack(rows)


def federated_round(case, tensors):
    local_names = list(tensors.get("local", {}))
    rows, sent_models, local = [], [], []
    for client in clients(case, tensors):
        start = client.params | client.buffers
        if client.index == case.sick_client:
            local.append({name: start[name] for name in local_names})
            continue
        trained = train(case, tensors, client)
        end = trained.params | trained.buffers
        local.append({name: end[name] for name in local_names})

        changes = {k: end[k] - start[k] for k in case.chosen if k not in local_names}
        kept = None
        if case.transform:
            changes, kept = squash(changes, *client.args[len(tensors["args"]) :])
        if "clip" in tensors:
            for name, buffer in trained.buffers.items():
                if buffer.is_floating_point() and name not in local_names:
                    changes[name] = buffer - start[name]
        size = norm(changes.values())
        factor = clip_factor(size, tensors.get("clip"))
        sent_models.append(end | {k: start[k] + factor * change for k, change in changes.items()})

        aux = tree_map(lambda steps: None if steps is None else steps.mean(0), trained.aux)
        rows.append({"losses": trained.losses.mean(), "aux": aux, "norms": size, "kept": kept})
        if case.keep_clients:
            rows[-1]["clients"] = trained.params

    dropped = torch.tensor([index == case.sick_client for index in range(case.count)])
    weights = client_weights(case, tensors)
    without_local = next(clients(case, tensors | {"local": {}}))
    server = without_local.params | without_local.buffers
    for name, sent in stack(sent_models).items():
        if name not in local_names:
            server[name] = torch.tensordot(weights / weights.sum(), sent.double(), 1)
    model = {"params": {}, "buffers": {}}
    for name, tensor in server.items():
        model["params" if name in tensors["params"][0] else "buffers"][name] = tensor
    return stack(rows) | model | {"local": stack(local), "dropped": dropped}
