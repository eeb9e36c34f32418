"""Small pieces that the contenders of several workloads share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.workload import Contender, Result, Run

Loss = Callable[[Any, Any], Tensor]
Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


def stateless(loss: Loss, net: nn.Module) -> Callable[[Mapping[str, Tensor], Any], Tensor]:
    """`loss` as a function of the parameters, as a user of raw `torch.func` writes it."""
    return lambda params, batch: loss(lambda x: torch.func.functional_call(net, params, x), batch)


def detached_params(net: nn.Module) -> dict[str, Tensor]:
    return {name: param.detach() for name, param in net.named_parameters()}


def with_cuda_graphs(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` under `torch.compile`, with Inductor's own CUDA graphs if its tensors are on a GPU."""
    compiled = torch.compile(fn, mode="reduce-overhead", fullgraph=True)

    def replayed(*args: Any) -> Any:
        # Each call's results then take the memory of the last one's.
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*args)

    return replayed


def take_grads(net: nn.Module) -> dict[str, Tensor]:
    """The gradients that `backward()` left on `net`, which is made ready for the next call."""
    grads = {name: param.grad for name, param in net.named_parameters()}
    net.zero_grad()
    return grads


def jax_contender(net: nn.Module, build: Callable[[], Run], **options: Any) -> Contender:
    """A contender whose call returns JAX arrays that are named and laid out as in `jax_twin`."""

    def read(arrays: Any) -> Result:
        from bench import jax_twin

        return jax_twin.to_torch(net, arrays)

    return Contender(build, read, **options)


def jax_layouts(
    net: nn.Module, build: Callable[..., Run], name: str = "jax"
) -> dict[str, Contender]:
    """`build(transposed=...)` for both layouts of a Linear weight: either may be much faster."""

    def read(arrays: Any) -> Result:
        from bench import jax_twin

        return jax_twin.to_torch(net, jax_twin.out_in(net, arrays))

    return {
        name: jax_contender(net, partial(build, transposed=False)),
        f"{name}-out-in": Contender(partial(build, transposed=True), read),
    }
