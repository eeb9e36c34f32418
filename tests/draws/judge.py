"""Run a `Case` through the library and through the plain loop, and list what differs."""

import functools
import random
import zlib

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_with_path
from torch.utils.checkpoint import checkpoint

from tests.draws import calls, plain, surroundings

TOLERANCE = 1e-7
LARGEST = 1e4
"""Beyond this, the training has diverged, and rounding decides the result."""
_DIFFERENCE_STEP = 1e-6


class NothingToCompare(Exception):
    """The plain loop's own results are not finite, or too large."""


def by_path(tree):
    leaves, _ = tree_flatten_with_path(tree)
    return {keystr(path): leaf for path, leaf in leaves if leaf is not None}


def direction(name, like):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(like.shape, generator=generator, dtype=torch.float64, device="cpu")
    return noise.to(like.device)


def projection(tensors):
    terms = [(tensor * direction(name, tensor)).sum() for name, tensor in tensors.items()]
    return sum(terms, torch.zeros((), dtype=torch.float64))


def objective(case, results):
    """Return a fixed random sum of the results. In half the draws, most get no cotangent."""
    if case.backward:
        return results["['losses']"].mean()
    local_buffers = [f"['local']['{name}']" for name in case.tensors["buffers"][0]]
    constants = ("['buffers']", "['record']", *local_buffers)
    chosen = {}
    for name, result in results.items():
        is_left_out = case.seed % 2 and random.Random(f"{case.seed} {name}").random() < 0.7
        if result.is_floating_point() and not is_left_out and not name.startswith(constants):
            chosen[name] = result
    return projection(chosen)


def gradients(value, variables, **options):
    if not value.requires_grad:
        return {name: torch.zeros_like(variable) for name, variable in variables.items()}
    grads = torch.autograd.grad(value, list(variables.values()), materialize_grads=True, **options)
    return dict(zip(variables, grads, strict=True))


def moving_tensors(case):
    tensors = by_path(case.tensors)
    return {path: tensors[path] for path in case.moving}


def run_library(case, moving=None):
    """Return the library's results by name, with other values for the `moving` tensors."""
    tensors = case.tensors
    if moving is not None:
        tensors = tree_map_with_path(lambda path, own: moving.get(keystr(path), own), tensors)
    verb = getattr(calls, case.verb)
    torch.manual_seed(case.seed)
    with getattr(torch, case.grad_mode)(), surroundings.SETTINGS[case.setting]():
        if case.setting == "checkpoint" and not case.backward:
            return by_path(checkpoint(verb, case, tensors, use_reentrant=False))
        return by_path(verb(case, tensors))


def derivatives_by_autograd(case, results):
    moving = moving_tensors(case)
    twice = case.derivative == "twice"
    grads = gradients(objective(case, results), moving, create_graph=twice)
    if case.derivative == "func.jvp":
        return {"slope": projection(grads)}
    derivatives = {f"gradient by {path}": grad for path, grad in grads.items()}
    if twice:
        second = gradients(projection(grads), moving)
        derivatives |= {f"second derivative by {path}": own for path, own in second.items()}
    return derivatives


def expected_results(case):
    with sdpa_kernel(SDPBackend.MATH):
        results = by_path(getattr(plain, case.verb)(case, case.tensors))
    if case.derivative:
        results |= derivatives_by_autograd(case, results)
    if not all((result.double().abs() < LARGEST).all() for result in results.values()):
        raise NothingToCompare
    return results


def found_results(case):
    moving = moving_tensors(case)

    def objective_and_results(values):
        results = run_library(case, values)
        return objective(case, results), results

    if case.derivative == "func.grad":
        grads, results = torch.func.grad(objective_and_results, has_aux=True)(moving)
    elif case.derivative == "func.jvp":
        tangents = {path: direction(path, tensor) for path, tensor in moving.items()}
        _, slope, results = torch.func.jvp(
            objective_and_results, (moving,), (tangents,), has_aux=True
        )
        return results | {"slope": slope}
    elif case.derivative == "func.vmap":
        # The first of two runs has other values, and the second the drawn ones.
        pairs = {path: torch.stack([0.9 * tensor, tensor]) for path, tensor in moving.items()}
        both = torch.func.vmap(functools.partial(run_library, case), randomness="different")(pairs)
        results = {name: pair[1] for name, pair in both.items()}
        return results | derivatives_by_autograd(case, results)
    elif case.backward:
        results = run_library(case)
        grads = {path: taken_grad(tensor) for path, tensor in moving.items()}
    else:
        results = run_library(case)
        return results | (derivatives_by_autograd(case, results) if case.derivative else {})
    return results | {f"gradient by {path}": grad for path, grad in grads.items()}


def taken_grad(tensor):
    grad, tensor.grad = tensor.grad, None
    return torch.zeros_like(tensor) if grad is None else grad


def differences(found, expected, tolerance):
    for name in sorted(found.keys() | expected.keys()):
        if name not in found or name not in expected:
            yield f"{name} is on one side only"
        elif found[name].shape != expected[name].shape:
            yield f"{name} has the shape {found[name].shape}, not {expected[name].shape}"
        elif found[name].numel() > 0:
            error = (found[name].double() - expected[name].double()).abs().max()
            size = expected[name].double().abs().max()
            # The mean of counters is rounded.
            is_rounded = expected[name].is_floating_point() and found[name].dtype == torch.int64
            if not error <= tolerance * (1 + size) + (0.5 if is_rounded else 0):
                yield f"{name} is off by {error:.2g} in {size:.2g}"


def slope_differences(case, found):
    """Compare the derivative with central differences of calls that draw the same masks."""
    moving = moving_tensors(case)
    starts = {path: tensor.detach().clone() for path, tensor in moving.items()}
    # A weight of zero cannot become negative.
    ways = {path: direction(path, start) * (start != 0) for path, start in starts.items()}
    if case.derivative == "func.jvp":
        if not all(way.all() for way in ways.values()):
            return []
        slope = found["slope"]
    else:
        slope = sum((found[f"gradient by {path}"] * way).sum() for path, way in ways.items())

    values = []
    for step in (_DIFFERENCE_STEP, -_DIFFERENCE_STEP):
        for path, tensor in moving.items():
            tensor.detach().copy_(starts[path] + step * ways[path])
        results = found_results(case)
        values.append(objective(case, {k: v for k, v in results.items() if k.startswith("[")}))
    expected = (values[0] - values[1]) / (2 * _DIFFERENCE_STEP)
    return differences({"slope": slope}, {"slope": expected}, 1e-4)


def inputs_of(case):
    tensors = [case.tensors, [net.state_dict() for net in case.nets]]
    return {path: tensor.detach().nan_to_num() + 0 for path, tensor in by_path(tensors).items()}


def faults(case):
    """Return a sentence for each wrong result or changed input."""
    expected = expected_results(case)
    before = inputs_of(case)
    with surroundings.library_settings(case):
        found = found_results(case)
        wrong = [f"the input {text}" for text in differences(inputs_of(case), before, 0)]
        if any(tensor.grad is not None for tensor in moving_tensors(case).values()):
            wrong.append("an input got a .grad")
        if case.dropout or case.seed % 3 == 0:
            again = found_results(case)
            wrong += [f"in a second call, {text}" for text in differences(again, found, 1e-11)]

        # The plain loop draws other masks, and differences also see what `detach` hides.
        has_detach = case.first_order or case.model.has("running mean", "spectral norm")
        if not case.dropout:
            wrong += differences(found, expected, TOLERANCE)
        elif case.derivative and not has_detach:
            wrong += slope_differences(case, found)
    return wrong


def is_due(case, error):
    """Return whether `error` is a refusal that the manual announces for such a call."""
    has_hooks = case.setting in ("saved-tensor hooks", "save_on_cpu")
    is_replayed = case.method != "Reverse"
    may_keep_graph = case.derivative or "changes" in case.tensors
    refusals = {
        "factored=True": case.setting == "function mode",
        "saved-tensor hooks need plain autograd": has_hooks and case.options.get("vmap"),
        "would cut the tangents of Forward": has_hooks and case.method == "Forward",
        "cannot be vectorised: vmap: inplace arithmetic": case.method == "Forward",
        "cannot take a state out of torch.func.vmap": case.derivative == "func.vmap",
        "must see which clients are finite": case.derivative == "func.vmap",
        "Truncate has no forward-mode derivative": case.derivative == "func.jvp",
        "cannot be differentiated again. Use Reverse": is_replayed and case.derivative == "twice",
        "Compiled code has one plain": "compile" in case.options and case.derivative == "twice",
        "counts in the norm of each update": "clip" in case.tensors and may_keep_graph,
    }
    return any(applies and words in str(error) for words, applies in refusals.items())
