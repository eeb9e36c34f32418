"""Make the call that a `Case` describes, and return its results as `plain.py` does."""

import torch
from torch.utils._pytree import tree_map

import diffparams as dp
from tests.draws import plain
from tests.draws.cases import Pieces

METHODS = {
    "Reverse": dp.methods.Reverse(),
    "Checkpoint": dp.methods.Checkpoint(),
    "one slot": dp.methods.Checkpoint(1),
    "stored on the CPU": dp.methods.Checkpoint(store="cpu"),
    # No draw has more steps, so nothing is cut.
    "Truncate": dp.methods.Truncate(3),
    "Forward": dp.methods.Forward(),
}


def make_model(case, tensors):
    members = case.nets
    if case.made_weights:
        members = []
        for net, params in zip(case.nets, tensors["params"], strict=True):
            made = {name: params[name] * 1 for name in case.trainable}
            members.append(dp.functional(net).replace(params=made))
    model = dp.stack(members) if case.stacked_model else members[0]
    if "changes" not in tensors:
        return model
    changes = {}
    for name, change in tensors["changes"].items():
        changes[name] = dp.LowRank(*change) if len(change) == 2 else change[0]
    return dp.functional(model).add(changes)


def make_updater(case, lr):
    if case.schedule:
        lr = halving
    if case.slower_biases:
        lr = {"*bias": lr / 2, "*": lr}
    if case.rule == "adamw":
        updater = dp.updaters.AdamW(lr, weight_decay=0.1, eps_root=0.01)
    elif case.rule == "nesterov":
        updater = dp.updaters.SGD(lr, momentum=0.8, nesterov=True, weight_decay=0.05)
    else:
        updater = dp.updaters.SGD(lr, momentum=0.8 if case.rule == "momentum" else 0)
    return dp.updaters.Clip(updater, case.max_norm) if case.max_norm else updater


def halving(step):
    return 0.1 * 0.5 ** step.double()


def make_state(case, tensors):
    params = tensors["params"][0]
    state = make_updater(case, 0.1).init({name: params[name].detach() for name in case.chosen})
    rows = (case.count,) if case.stacked_state else ()
    state = tree_map(lambda t: (t + plain.STEPS_IN_STATE).expand(rows + t.shape), state)
    for name, moment in tensors["state"].items():
        if case.rule == "adamw":
            state[name] |= {"exp_avg": moment, "exp_avg_sq": moment**2}
        else:
            state[name] |= {"momentum_buffer": moment}
    return state


def over_time(case, batches):
    """Mark the batches of the steps: those of one client, or the stacked ones of all."""
    if case.time == "per_step":
        axis = 1 if case.form == "stacked" else 0
        return dp.per_step(tree_map(lambda *own: torch.stack(own, axis), *batches))
    if isinstance(batches[0], Pieces):
        batches = [dp.micro_batches(own.batches, weights=case.piece_weights) for own in batches]
    return batches[0] if case.time == "same" else dp.steps(batches)


def joined(batches):
    return tree_map(lambda *own: torch.cat(own), *batches)


def over_clients(case, data, mark=over_time):
    def stack(*own):
        return torch.stack(own, -1).movedim(-1, 0) if case.strided else torch.stack(own)

    if case.form == "single":
        return mark(case, data[0])
    if case.form == "shared":
        return dp.shared(mark(case, data[0]))
    if case.form == "stacked":
        return mark(case, tree_map(stack, *data))
    items = [mark(case, own) for own in data]
    if case.form == "examples":
        return dp.examples(joined(items))
    if case.form == "loaded examples":
        return dp.examples(joined(items[start : start + 2]) for start in range(0, len(items), 2))
    return dp.clients(iter(items) if case.form == "generator" else items, separable=case.separable)


def client_args(case, tensors):
    if case.shared_client_args:
        return tuple(map(dp.shared, tensors["client_args"]))
    return tensors["client_args"]


def call(case, tensors, *further_data, **options):
    inputs = [over_clients(case, tensors["data"]), *further_data]
    options |= case.options | {"args": tensors["args"]}
    if case.has_aux:
        options["has_aux"] = True
    if case.only:
        options["only"] = case.only
    if tensors["client_args"]:
        options["client_args"] = client_args(case, tensors)
    if case.rule:
        if case.stacked_updater:
            inputs.insert(0, dp.stack([make_updater(case, lr) for lr in tensors["lr"]]))
        else:
            inputs.insert(0, make_updater(case, tensors.get("lr", 0.1)))
        options["first_order"] = case.first_order
        options["proximal"] = case.proximal
        options["method"] = METHODS[case.method]
        options["steps"] = case.steps if case.time == "same" else None
        options["state"] = make_state(case, tensors) if "state" in tensors else None
    return getattr(dp, case.verb)(case.loss, make_model(case, tensors), *inputs, **options)


def tensors_of(case, model):
    params = dict(model.params)
    for name, frozen in model.frozen.items():
        # The members of a stack may share it.
        params[name] = frozen.expand(model.batch_shape + case.model.net.get_parameter(name).shape)
    return {"params": params, "buffers": dict(model.buffers)}


def formed(grads):
    return {name: g.dense() if isinstance(g, dp.LowRank) else g for name, g in grads.items()}


def norms_in(record):
    if record is None:
        return None
    return {name: getattr(record, name) for name in ("grad_norm", "update_norm", "weight_norm")}


def run(case, tensors):
    args = tensors["args"] if case.form == "single" else map(dp.shared, tensors["args"])
    inputs = (over_clients(case, tensors["data"]), *args, *client_args(case, tensors))
    output, model = dp.functional(make_model(case, tensors)).run(case.loss, *inputs)
    loss, aux = output if case.has_aux else (output, None)
    return {"loss": loss, "aux": aux, "buffers": tensors_of(case, model)["buffers"]}


def gradient(case, tensors):
    found = call(case, tensors)
    buffers = dict(found.model.buffers)
    return {"loss": found.loss, "aux": found.aux, "buffers": buffers, "grads": formed(found.grads)}


def jacobian(case, tensors):
    found = call(case, tensors)
    return {"losses": found.losses, "grads": found.grads}


def client_grads(case, tensors):
    found = call(case, tensors)
    return {
        "loss": found.losses,
        "aux": found.aux,
        "buffers": found.buffers,
        "grads": formed(found.grads),
        "norms": found.norms(),
        "sum": found.sum(weights=tensors.get("weights"), clip=tensors.get("clip")),
    }


def client_stats(case, tensors):
    clip = tensors.get("clip")
    found = call(
        case,
        tensors,
        weights=tensors.get("weights"),
        clip=dict.fromkeys(case.chosen, clip) if case.clip_each else clip,
        gram="gram" in case.statistics,
        per_parameter="per_parameter" in case.statistics,
        squares="squares" in case.statistics,
        dot=tensors.get("vectors"),
        sketch=dp.Sketch(plain.SKETCH_SIZE, seed=plain.SKETCH_SEED)
        if "sketch" in case.statistics
        else None,
    )
    rows = found if case.sick_client is None else found[case.healthy]
    names = ("losses", "aux", "norms", "gram", "parameter_norms", "dots", "sketch")
    totals = {"sum": found.sum, "squares": found.squares}
    return totals | {name: getattr(rows, name) for name in names}


def evaluate(case, tensors):
    found = call(case, tensors, local=tensors.get("local"))
    losses, aux = found if case.has_aux else (found, None)
    return {"losses": losses, "aux": aux}


def curvature(case, tensors):
    return call(case, tensors, kind=case.kind).matvec(tensors["vectors"])


def adapt(case, tensors):
    found = call(case, tensors)
    results = {"losses": found.losses, "aux": found.aux, "record": norms_in(found.record)}
    return results | tensors_of(case, found.model)


def maml(case, tensors):
    query = over_clients(case, tensors["query"], mark=lambda case, batch: batch)
    found = call(case, tensors, query, backward=case.backward)
    results = {"losses": found.losses, "aux": found.aux, "support losses": found.adapted.losses}
    results["record"] = norms_in(found.adapted.record)
    if case.backward:
        return results
    return results | tensors_of(case, found.adapted.model)


def federated_round(case, tensors):
    found = call(
        case,
        tensors,
        weights=tensors.get("weights"),
        clip=tensors.get("clip"),
        local=tensors.get("local"),
        keep_clients=case.keep_clients,
        transform=plain.squash if case.transform else None,
    )
    rows = {"losses": found.losses, "aux": found.aux, "norms": found.norms, "kept": found.kept}
    if case.keep_clients:
        rows["clients"] = tensors_of(case, found.clients)["params"]
    rows = tree_map(lambda own: None if own is None else own[case.healthy], rows)
    return rows | tensors_of(case, found.model) | {"local": found.local, "dropped": found.dropped}
