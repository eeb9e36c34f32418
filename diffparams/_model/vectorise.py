"""Map a function over clients with `vmap`, and give way to a loop where that fails."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from diffparams._model import trees
from diffparams._model.batches import rows
from diffparams._torch import functorch
from diffparams._utils import copies, scope


def vmapped(fn: Callable[..., Any], inputs: Any, *shared: Any) -> Any:
    """Stack `fn(inputs[i], *shared)` over the clients `i`, each with random numbers of its own.

    Every tensor of `inputs` has the client axis, but for those that a Model shares.
    """
    copies.refuse()
    tensors, tree_spec = trees.split(inputs)
    mapped = [index for index, flag in enumerate(tree_spec.mapped(tensors)) if flag]
    shapes: list[trees.TreeSpec] = []

    def one(*own: Tensor) -> list[Tensor]:
        filled = trees.put(tensors, mapped, own)
        outputs, shape = trees.split(fn(tree_spec.fill(filled), *shared))
        shapes.append(shape)
        return outputs

    try:
        outputs = functorch.flat_vmap(one, [tensors[index] for index in mapped])
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        scope.raise_interruption(error)
        raise scope.Unsupported(error) from error
    return shapes[0].fill(outputs)


class Attempt:
    """Encloses vectorised work. If `vmap` fails there, the code after the block is to loop.

    A fault of the user's is thus raised by the loop, once and in plain PyTorch's words. When `vmap`
    has failed for `key`, it `has_failed` for the rest of the running call.

    Attributes:
        setback: Why it has just failed, until `settle` has reported that.
    """

    def __init__(self, call: scope.Scope, key: Any) -> None:
        self._call, self._key = call, key
        self.fallback_reason: scope.FallbackReason | None = None

    @property
    def has_failed(self) -> bool:
        return self._key in self._call.looping

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        # A graph with a copy of the loss per client would take far too long to compile.
        if not isinstance(error, scope.Unvectorisable) or self._call.tracing:
            return False
        self.fallback_reason = scope.FallbackReason(error)
        self._call.looping.add(self._key)
        return True

    def settle(self, *, required: bool = False) -> None:
        """The loop has got through where `vmap` did not: warn, or raise if `vmap` is `required`."""
        fallback_reason, self.fallback_reason = self.fallback_reason, None
        if fallback_reason is None:
            return
        if required:
            raise RuntimeError(
                f"vmap=True, but {fallback_reason.file}:{fallback_reason.line} cannot be "
                f"vectorised: {fallback_reason.text} Leave vmap out, or pass vmap=False to loop "
                "with no warning."
            )
        if fallback_reason.accelerator is None:
            self._call.note(fallback_reason, "in a loop over the clients")
        else:
            fallback_reason.accelerator.fail(fallback_reason.reason)


def vectorise(fn: Callable[..., Any], *inputs: Any, key: Any, vmap: bool | None = None) -> Any:
    """Stack `fn(*inputs[i])` over `i`, in a loop if need be. It is for work that has no plan."""
    with scope.Scope() as call:
        if not (attempt := Attempt(call, key)).has_failed and vmap is not False:
            with attempt:
                return vmapped(lambda own: fn(*own), inputs)
        found = [([index], fn(*own)) for index, own in enumerate(rows.each(inputs))]
        attempt.settle(required=bool(vmap))
    return rows.stacked(found, "result")
