"""`torch.utils.checkpoint` under transforms and higher derivatives, where torch's version fails.

The block runs once with its graph, while its ops are recorded. If the record has them all, and
nothing else refers to that graph, the results get a new graph that plays the ops back in the
backward pass. Otherwise they keep the graph that they have, and the block saves no memory.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from diffparams._ops import attention
from diffparams._ops.mode import Rewrites
from diffparams._ops.op_recorder import OpRecorder, Playback, Slot
from diffparams._ops.recompute import recompute
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import engine, functorch, internals, mode_stack, overrides, references
from diffparams._utils.pytrees import PyTree

Block = Callable[..., PyTree]

_OPTIONS = {*inspect.signature(checkpoint).parameters, "preserve_rng_state"} - {"args", "kwargs"}
"""The keywords that are not the block's. Before torch 2.14, the signature lacks one of them."""


def in_recorded_block() -> bool:
    """Return whether the running code is in a block whose activations may yet be dropped."""
    modes = internals.function_modes()
    return any(isinstance(mode, OpRecorder) and mode.is_complete for mode in modes)


def _checkpoint(
    torch_checkpoint: Block, /, function: Block | None = None, *args: object, **kwargs: object
) -> PyTree:
    """Run in place of `torch_checkpoint` during a call."""
    modes = [mode for mode in internals.function_modes() if isinstance(mode, Rewrites)]
    # The reentrant kind checks its options, and comes back here as the other kind.
    if not modes or function is None or kwargs.get("use_reentrant") is not False:
        return torch_checkpoint(function, *args, **kwargs)
    mode = modes[-1]
    if mode.allows_plain_checkpoints:
        return torch_checkpoint(_with_attention_rewritten(function), *args, **kwargs)
    if "context_fn" in kwargs:
        return torch_checkpoint(function, *args, **kwargs)

    block_kwargs = {name: value for name, value in kwargs.items() if name not in _OPTIONS}
    if not _can_record(mode):
        return function(*args, **block_kwargs)
    recorder = OpRecorder()
    with mode_stack.beneath(recorder):
        # No variable may hold the result, or its graph would count as referred to.
        holder = [function(*args, **block_kwargs)]
    if recorder.is_complete:
        with mode_stack.unseen():
            _replace_graph(recorder, holder)
    return holder[0]


overrides.handle_checkpoints(_checkpoint)


def _can_record(mode: Rewrites) -> bool:
    """Return whether recording a block that starts here could save any memory."""
    if mode.traced or functorch.forward_mode_active() or not torch.is_grad_enabled():
        return False
    is_inside_a_block = in_recorded_block() or engine.checkpointing()
    return not is_inside_a_block


def _replace_graph(recorder: OpRecorder, holder: list[PyTree]) -> None:
    """Give the block's result, which only `holder` holds, a graph that plays the ops back."""
    values = recorder.alive()
    output_slots: dict[Slot, Slot] = {}

    def take_out(tensor: Tensor) -> Tensor | Slot:
        slot = recorder.slot_of(tensor)
        if slot is None:
            return tensor
        return output_slots.setdefault(slot, slot)

    _replace_items(holder, Tensor, take_out)
    # A hook or a gradient by a tensor that was kept would miss what goes through the new graph.
    if output_slots and not references.any_held_elsewhere(values) and recorder.is_current():
        inputs = [tensor for tensor, _ in recorder.inputs.values()]
        outputs = [values[slot] for slot in output_slots]
        if _have_separate_memory(outputs, inputs):
            recomputed = recompute(Playback(recorder, list(output_slots)), inputs, outputs=outputs)
            values = dict(zip(output_slots, recomputed, strict=True))
    _replace_items(holder, Slot, values.__getitem__)


def _have_separate_memory(outputs: list[Tensor], inputs: list[Tensor]) -> bool:
    """Return whether no output shares memory, which autograd would forget in the new graph."""
    storages = set(map(functorch.storage_id, outputs))
    return len(storages) == len(outputs) and storages.isdisjoint(map(functorch.storage_id, inputs))


def _replace_items(tree: PyTree, kind: type, replace: Callable[[Any], object]) -> PyTree:
    """Replace the items of a `kind`. Lists and dicts, which may be shared, keep their identity."""
    if isinstance(tree, kind):
        return replace(tree)
    if type(tree) is tuple:
        return tuple([_replace_items(item, kind, replace) for item in tree])
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make([_replace_items(item, kind, replace) for item in tree])
    if type(tree) is list:
        tree[:] = [_replace_items(item, kind, replace) for item in tree]
    elif type(tree) is dict:
        for key in tree:
            tree[key] = _replace_items(tree[key], kind, replace)
    return tree


def _with_attention_rewritten(function: Block) -> Block:
    """Rewrite attention in both runs of torch's checkpoint. The second is outside `Rewrites`."""
    mode = _AttentionRewrite()

    def block(*args: object, **kwargs: object) -> PyTree:
        with mode:
            return function(*args, **kwargs)

    return block


class _AttentionRewrite(TorchFunctionMode):
    """Applies the one rule that a plain training loop gets, and no other."""

    def __torch_function__(
        self,
        func: TorchFunction,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = attention.in_training_loop(self, func, *args, **kwargs)
        if result is NotImplemented:
            return func(*args, **kwargs)
        return result
