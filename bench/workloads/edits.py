"""Thin changes to a language model with distilgpt2's shapes: LoRA adapters, and MEND's edits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diffparams as dp
from bench import peers
from bench.workload import Contender, Result, Workload

TOKENS = 50257
EDITED = [f"transformer.h.{block}.mlp.{part}" for block in (3, 4, 5) for part in ("c_fc", "c_proj")]


def _language_model(device: torch.device) -> Any:
    """Random weights cost what pretrained ones do, and need no download."""
    import transformers

    config = transformers.GPT2Config(n_layer=6, use_cache=False)
    return transformers.GPT2LMHeadModel(config).to(device).eval().requires_grad_(False)


def _losses(net: nn.Module, ids: Tensor) -> Tensor:
    """The mean loss of each text."""
    logits = net(input_ids=ids[:, :-1]).logits
    each_token = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
    return each_token.view(len(ids), -1).mean(1)


def _loss(net: nn.Module, ids: Tensor) -> Tensor:
    return _losses(net, ids).sum()


def adapters(device: torch.device) -> Workload:
    import peft

    config = peft.LoraConfig(r=8, fan_in_fan_out=True, init_lora_weights=False)
    config.target_modules = {"c_attn"}
    net = peft.get_peft_model(_language_model(device), config).eval()
    ids = torch.randint(TOKENS, (16, 1, 17), device=device)
    model = dp.functional(net)
    names = list(model.params)
    stacked = {
        name: nn.Parameter(0.02 * torch.randn(len(ids), *param.shape, device=device))
        for name, param in model.params.items()
    }

    def gradient(params: Mapping[str, Tensor], own_ids: Tensor) -> list[Tensor]:
        value = _loss(lambda **inputs: torch.func.functional_call(net, params, (), inputs), own_ids)
        return list(torch.autograd.grad(value, list(params.values())))

    def loop() -> Result:
        rows = [gradient({n: stacked[n][i] for n in names}, own) for i, own in enumerate(ids)]
        return dict(zip(names, map(torch.stack, zip(*rows, strict=True)), strict=True))

    def one_adapter() -> Result:
        grads = torch.autograd.grad(_loss(net, ids[:, 0]), list(model.params.values()))
        return dict(zip(names, grads, strict=True))

    def one_adapter_by_texts(_: Result) -> Result:
        rows = [gradient(model.params, own) for own in ids]
        return dict(zip(names, map(sum, zip(*rows, strict=True)), strict=True))

    @torch.no_grad()
    def by_client_grads() -> Result:
        return dp.client_grads(_loss, model.replace(params=stacked), ids).grads

    def by_backward() -> Result:
        losses, _ = model.replace(params=stacked).run(_loss, ids)
        return dict(zip(names, torch.autograd.grad(losses.sum(), [*stacked.values()]), strict=True))

    contenders = {
        "loop": Contender(lambda: loop),
        "one-adapter": Contender(
            lambda: one_adapter, expect=one_adapter_by_texts, note="one adapter on all texts"
        ),
        "ours": Contender(lambda: by_client_grads),
        "ours-call": Contender(lambda: by_backward),
    }
    description = "gradients of 16 LoRA adapters of rank 8 on distilgpt2's shapes, 16 tokens each"
    return Workload(description, contenders, baseline="one-adapter")


class _Editor(nn.Module):
    """Maps each token's input and output gradient at a layer to the factors of an edit."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Linear(768 + 3072, 64)
        self.up = nn.Linear(64, 768 + 3072)

    def forward(self, inputs: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
        joined = F.normalize(inputs, dim=-1), F.normalize(grads, dim=-1)
        features = torch.cat(joined, -1)
        features = features + self.up(self.down(features).relu())
        new_inputs, new_grads = features.split([inputs.shape[-1], grads.shape[-1]], -1)
        return new_inputs, -0.01 * new_grads


@contextlib.contextmanager
def _hooked(net: nn.Module, hook: Callable[..., Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as handles:
        for path in EDITED:
            handles.enter_context(
                net.get_submodule(path).register_forward_hook(partial(hook, path))
            )
        yield


def mend(device: torch.device) -> Workload:
    net = _language_model(device)
    editor = _Editor().to(device)
    edits, rephrased = torch.randint(TOKENS, (2, 8, 17), device=device)
    model = dp.functional(net)

    def by_hand() -> Result:
        inputs, outputs = {}, {}

        def record(path: str, _: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
            inputs[path] = args[0].detach()
            outputs[path] = output.requires_grad_()
            return output

        with _hooked(net, record):
            grads = torch.autograd.grad(_loss(net, edits), list(outputs.values()))
        factors = {
            path: editor(inputs[path], grad) for path, grad in zip(EDITED, grads, strict=True)
        }
        outputs.clear()

        def edit(path: str, _: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
            keys, values = factors[path]
            return output + (args[0] @ keys.mT) @ values

        with _hooked(net, edit):
            _losses(net, rephrased).mean().backward()
        return peers.take_grads(editor)

    def ours() -> Result:
        names = [f"{path}.weight" for path in EDITED]
        grads = dp.client_grads(_loss, model, edits[:, None], only=names, factored=True).grads
        changes = {}
        for name, grad in grads.items():
            keys, values = editor(grad.left.mT, grad.right)
            changes[name] = dp.LowRank(keys.mT, values)
        losses, _ = model.add(changes).run(_loss, rephrased[:, None])
        losses.mean().backward()
        return peers.take_grads(editor)

    contenders = {"by-hand": Contender(lambda: by_hand), "ours": Contender(lambda: ours)}
    description = "MEND's meta-gradient, 8 edits of 16 tokens to 6 matrices, distilgpt2's shapes"
    return Workload(description, contenders, reference="by-hand", baseline="by-hand")


WORKLOADS = {"adapters": adapters, "mend": mend}
