"""How long a result's cell takes for a narrow 12-layer Llama, and how large it is.

python -m bench.cells
"""

from __future__ import annotations

import timeit
from collections.abc import Iterator

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import diffparams as dp

CONFIG = transformers.LlamaConfig(
    vocab_size=256,
    hidden_size=48,
    intermediate_size=96,
    num_hidden_layers=12,
    num_attention_heads=2,
)
RANK = 4


def loss(net: nn.Module, ids: Tensor) -> Tensor:
    return F.cross_entropy(net(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())


def results(net: nn.Module) -> Iterator[tuple[str, object]]:
    yield "Model", dp.functional(net)
    for count in (8, 1024):
        ids = torch.randint(CONFIG.vocab_size, (count, 1, 9))
        yield f"ClientGrads of {count}", dp.client_grads(loss, net, ids)
        yield f"ClientGrads of {count}, factored", dp.client_grads(loss, net, ids, factored=True)
        yield f"ClientStats of {count}", dp.client_stats(loss, net, ids, per_parameter=True)

        changes = {}
        for name, weight in net.named_parameters():
            if weight.ndim == 2:
                height, width = weight.shape
                left = torch.randn(count, height, RANK)
                changes[name] = dp.LowRank(left, torch.randn(count, RANK, width))
        yield f"Model of {count}, low-rank", dp.functional(net).add(changes)

    # This has the most tensors: the weights, Adam's state, and the four fields of the record.
    tasks = dp.maml(loss, net, dp.updaters.Adam(), ids[:8], ids[:8], steps=2, record=True)
    tasks.losses.mean().backward()
    yield "Tasks of 8, with a record", tasks


def main() -> None:
    for name, result in results(transformers.LlamaForCausalLM(CONFIG)):
        seconds = min(timeit.repeat(result._repr_html_, number=1, repeat=3))
        size = len(result._repr_html_().encode()) / 1000
        print(f"{name:32}{seconds:6.3f} s{size:6.0f} kB")


if __name__ == "__main__":
    main()
