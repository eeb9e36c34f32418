"""The function mode for code that only looks at torch's ops, or refuses some of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from diffparams._torch import internals

TorchFunction = Callable[..., Any]
"""Whatever a function mode is given: a torch function, a method of `Tensor`, or an operator."""
Arguments = Sequence[Any]
Keywords = dict[str, Any]


class Watch(TorchFunctionMode):
    """Reports every op to callbacks, and runs it as it would run without them.

    A callback may raise, to refuse the op. The ops that a callback itself calls are not reported.

    Args:
        before: Called as `before(func, args, kwargs)` before the op runs.
        after: Called as `after(func, args, kwargs, result)` once the op has returned.
        inside_attention: Report the ops inside `F.multi_head_attention_forward`, such as its
            projections, in place of that one call.
    """

    def __init__(
        self,
        *,
        before: Callable[[TorchFunction, Arguments, Keywords], None] | None = None,
        after: Callable[[TorchFunction, Arguments, Keywords, Any], None] | None = None,
        inside_attention: bool = False,
    ) -> None:
        self._before = before
        self._after = after
        self._inside_attention = inside_attention

    def __torch_function__(
        self,
        func: TorchFunction,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if self._inside_attention and func is F.multi_head_attention_forward:
            with self:
                return internals.see_through(func)(*args, **kwargs)
        if self._before is not None:
            self._before(func, args, kwargs)
        result = func(*args, **kwargs)
        if self._after is not None:
            self._after(func, args, kwargs, result)
        return result
