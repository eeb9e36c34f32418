"""Keep `torch.compile` out of our functions, without importing its compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from diffparams._torch import private

F = TypeVar("F", bound=Callable[..., Any])


def opaque(function: F) -> F:
    """Have Dynamo end its graph at a call of `function`, and run all that this calls as it is.

    `torch.compiler.disable` does that too, but takes a second to import, and a frame per call.
    """
    set_strategy = private.find("_C._dynamo.eval_frame.set_code_exec_strategy")
    strategy = private.find("_C._dynamo.eval_frame._FrameExecStrategy")
    skip = private.find("_C._dynamo.eval_frame._FrameAction.SKIP")
    if None not in (set_strategy, strategy, skip):
        set_strategy(function.__code__, strategy(skip, skip))
        vars(function)["_torchdynamo_disable"] = True
    return function
