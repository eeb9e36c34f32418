"""Pretrained distilgpt2 with LoRA on Shakespeare: a gradient per speaker, and a MAML step.

Run `python -m bench.lora FOLDER`, where FOLDER holds tinyshakespeare.txt. The model is downloaded.
"""

from __future__ import annotations

import argparse
import collections
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import diffparams as dp
from bench import harness, machine, report
from bench.workload import Contender, Result, Workload

MODEL = "distilbert/distilgpt2"
LINES, TOKENS, LR = 2, 12, 0.1


def lines_by_speaker(text: str) -> list[list[str]]:
    """Each speaker's lines, from the speaker who has the most."""
    spoken = collections.defaultdict(list)
    for speech in text.strip().split("\n\n"):
        speaker, *lines = speech.strip().splitlines()
        spoken[speaker] += lines
    return sorted(spoken.values(), key=len, reverse=True)


def loss(net: Any, batch: Any) -> Tensor:
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return net(**batch, labels=labels, use_cache=False).loss


def _trainable(net: nn.Module) -> dict[str, Tensor]:
    return {name: param for name, param in net.named_parameters() if param.requires_grad}


def loop_gradients(net: nn.Module, batches: Sequence[Any]) -> Result:
    names, params = zip(*_trainable(net).items(), strict=True)
    rows = [torch.autograd.grad(loss(net, batch), params) for batch in batches]
    return dict(zip(names, map(torch.stack, zip(*rows, strict=True)), strict=True))


def our_gradients(net: nn.Module, batches: Any) -> Result:
    return dp.client_grads(loss, net, batches).grads


def loop_maml(net: nn.Module, supports: Sequence[Any], queries: Sequence[Any]) -> Result:
    names, params = zip(*_trainable(net).items(), strict=True)

    def task(support: Any, query: Any) -> Sequence[Tensor]:
        # The fused attention has no second derivative.
        with sdpa_kernel(SDPBackend.MATH):
            grads = torch.autograd.grad(loss(net, support), params, create_graph=True)
        adapted = {n: p - LR * g for n, p, g in zip(names, params, grads, strict=True)}
        value = loss(lambda **inputs: torch.func.functional_call(net, adapted, (), inputs), query)
        return torch.autograd.grad(value, params)

    columns = zip(*map(task, supports, queries), strict=True)
    return {name: torch.stack(column).mean(0) for name, column in zip(names, columns, strict=True)}


def our_maml(net: nn.Module, support: Any, query: Any) -> Result:
    names, params = zip(*_trainable(net).items(), strict=True)
    losses = dp.maml(loss, net, dp.updaters.SGD(LR), support, query).losses
    return dict(zip(names, torch.autograd.grad(losses.mean(), params), strict=True))


def workloads(net: nn.Module, supports: list[Any], queries: list[Any]) -> dict[str, Workload]:
    """The two jobs, from one tokenised support and query batch per speaker."""
    support, query = dp.stack(supports), dp.stack(queries)
    jobs = {
        "lora": (partial(loop_gradients, net, supports), partial(our_gradients, net, support)),
        "lora-maml": (
            partial(loop_maml, net, supports, queries),
            partial(our_maml, net, support, query),
        ),
    }
    speakers, lines, tokens = support["input_ids"].shape
    sizes = f"{speakers} speakers x {lines} lines x {tokens} tokens"
    return {
        name: Workload(
            sizes, {"loop": Contender(lambda f=loop: f), "ours": Contender(lambda f=ours: f)}
        )
        for name, (loop, ours) in jobs.items()
    }


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line. The status is 1 if a result differs from the plain loop's."""
    parser = argparse.ArgumentParser(prog="python -m bench.lora", description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that holds tinyshakespeare.txt")
    parser.add_argument("--speakers", type=int, default=4, help="how many (default: 4)")
    parser.add_argument("--seconds", type=float, default=15, help="to time each job (default: 15)")
    options = parser.parse_args(argv)
    if not (path := options.folder / "tinyshakespeare.txt").is_file():
        parser.error(f"{path} does not exist.")
    speakers = [lines for lines in lines_by_speaker(path.read_text()) if len(lines) >= 2 * LINES]
    if not 1 <= options.speakers <= len(speakers):
        parser.error(f"--speakers must be between 1 and {len(speakers)}.")
    device = torch.device("cpu")
    machine.confine(1, device)

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    encode = partial(tokenizer, padding="max_length", truncation=True, max_length=TOKENS)
    supports, queries = (
        [
            encode(lines[at : at + LINES], return_tensors="pt")
            for lines in speakers[: options.speakers]
        ]
        for at in (0, LINES)
    )
    torch.manual_seed(0)
    net = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_safetensors=True)
    net = peft.get_peft_model(net, peft.LoraConfig(r=8, task_type="CAUSAL_LM", fan_in_fan_out=True))
    # Half of a new adapter is zero, so that the other half would have no gradient to compare.
    warm = dp.adapt(loss, net.eval(), dp.updaters.SGD(LR), queries[0], first_order=True).model
    net.load_state_dict(warm.state_dict())

    right = True
    for name, workload in workloads(net, supports, queries).items():
        rows = harness.measure(workload, list(workload.contenders), device, options.seconds)
        print(f"\n{report.table(name, report.summary(workload, rows))}", flush=True)
        right &= all(row.status == "ok" for row in rows)
    return int(not right)


if __name__ == "__main__":
    sys.exit(main())
