"""Name the cause when a hyperparameter's graph is used in a second backward pass."""

from __future__ import annotations

from typing import NoReturn, cast

from torch import Tensor

from diffparams._torch import engine, graphs
from diffparams._utils import call_context

_WATCHED = "diffparams.watched"


def watch(value: Tensor, name: str) -> None:
    """Explain the failure of a later backward pass through the freed graph of `value`.

    Only a pass that torch would refuse anyway gets the error, which names the option `name`.
    """
    node = value.grad_fn
    if node is None or not call_context.is_eager():
        return
    # torch's stubs call it a method.
    metadata = cast(dict[str, bool], node.metadata)
    if _WATCHED in metadata:
        return
    metadata[_WATCHED] = True
    is_first = True

    def refuse(_: object) -> NoReturn:
        raise RuntimeError(
            f"The updater's {name} was computed before an earlier backward(), which freed its "
            "graph, and it still has the value of that time. Make the updater anew in each "
            "meta-step, as in SGD(lr=log_lr.exp()), or give it an nn.Parameter or a learnable "
            "schedule."
        )

    def check_graph(grads: object) -> None:
        nonlocal is_first
        if is_first:
            is_first = False
            return
        # A hook that held its own node would keep the graph alive for good.
        this_node = engine.running_node()
        for freed_node in filter(engine.is_freed, graphs.behind([this_node])):
            if freed_node is this_node:
                refuse(grads)
            freed_node.register_prehook(refuse)

    node.register_prehook(check_graph)
