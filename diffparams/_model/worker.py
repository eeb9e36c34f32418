"""One private copy of a module for all the passes of a loop that keeps no graph."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from diffparams._model.binding import Copy, dress
from diffparams._model.model import Model, parts
from diffparams._torch import internals
from diffparams._utils import objects


class Worker:
    """Puts each pass's values into the same copy, and makes a new one if a loss has changed it.

    So every pass starts from the user's module, as it does under `vmap`.
    """

    _copy: Copy | None = None

    def holding(self, model: Model) -> Copy | None:
        """The copy, whose trainable parameters are leaves; None if its tensors cannot be reused."""
        module_spec, tensors = parts(model)
        frozen, state = tensors[module_spec.frozen], module_spec.frozen.stop
        if self._copy and self._is_unchanged(frozen):
            own = self._copy.tensors
            for index in range(module_spec.params.stop):
                if tensors[index] is not self._values[index]:
                    own[index].data = tensors[index]
            for index in range(state, len(own)):
                # New memory, since the last pass's result holds the old.
                own[index].data = tensors[index].clone()
        elif all(type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided for t in tensors):
            self._leaves = [p.detach().requires_grad_() for p in tensors[module_spec.params]]
            dress(module_spec, self._leaves, ours=True)
            self._copy = Copy(module_spec, [*self._leaves, *tensors[module_spec.params.stop :]])
            held: list[Any] = [*map(vars, (*self._copy.modules, *self._leaves))]
            held += [value for state in held for value in state.values()]
            if not module_spec.is_plain:
                held = [*objects.nested([x for x in held if isinstance(x, _MUTABLE)], set())]
            self._snapshot = objects.Snapshot([x for x in held if isinstance(x, _MUTABLE)])
            self._frozen, self._state = frozen, self._copy.tensors[state:]
        else:
            self._copy = None
        self._values: Sequence[Tensor] = tensors
        return self._copy

    def _is_unchanged(self, frozen: Sequence[Tensor]) -> bool:
        return (
            self._snapshot.is_current()
            and all(map(operator.is_, frozen, self._frozen))
            and not any(p.grad is not None or internals.has_hooks(p) for p in self._leaves)
            and not any(tensor.requires_grad for tensor in self._state)
        )


_MUTABLE = tuple(kind for kind in objects.CONTAINERS if kind is not tuple)
