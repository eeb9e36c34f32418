"""Name the cause when a hyperparameter's graph is used in a second backward pass."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor

from diffparams._torch import engine, graphs
from diffparams._utils import scope

_WATCHED = "diffparams.watched"


def watch(value: Tensor, name: str) -> None:
    """Only a backward pass that torch would refuse anyway gets our error."""
    node: Any = value.grad_fn
    if node is None or not scope.is_eager() or _WATCHED in node.metadata:
        return
    node.metadata[_WATCHED] = True
    is_first = True

    def refuse(_: Any) -> NoReturn:
        raise RuntimeError(
            f"The updater's {name} was computed before an earlier backward(), which freed its "
            "graph, and it still has the value of that time. Make the updater anew in each "
            "meta-step, as in SGD(lr=log_lr.exp()), or give it an nn.Parameter or a learnable "
            "schedule."
        )

    def look(grads: Any) -> None:
        nonlocal is_first
        # A hook that held its own node would keep the graph alive for good.
        own = engine.running_node()
        for node in () if is_first else filter(engine.is_freed, graphs.behind([own])):
            refuse(grads) if node is own else node.register_prehook(refuse)
        is_first = False

    node.register_prehook(look)
