"""DP-SGD's clipped sum over every weight of a transformer, against both of Opacus' ways."""

from __future__ import annotations

import copy
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.models import Batch
from bench.workload import Contender, Result, Run, Workload
from bench.workloads import clipped_sums


class _Classifier(nn.Module):
    """A BERT with the sizes of all-MiniLM-L6-v2, random weights and no dropout."""

    def __init__(self) -> None:
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        config = BertConfig(
            hidden_size=384,
            intermediate_size=1536,
            num_hidden_layers=6,
            num_attention_heads=12,
            hidden_dropout_prob=0,
            attention_probs_dropout_prob=0,
        )
        self.bert = BertForSequenceClassification(config)

    def forward(self, ids: Tensor) -> Tensor:
        # Opacus needs every layer's input to have a row for each example.
        positions = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
        types = torch.zeros_like(ids)
        return self.bert(input_ids=ids, position_ids=positions, token_type_ids=types).logits


def with_hooks(net: nn.Module, batches: Batch) -> Run:
    """Opacus' default, which forms every example's gradient."""
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    warnings.filterwarnings("ignore", "Full backward hook is firing")
    net = copy.deepcopy(net)
    ids, labels = (tensor.flatten(0, 1) for tensor in batches)
    wrapped = GradSampleModule(net, loss_reduction="sum")
    optimizer = DPOptimizer(
        torch.optim.SGD(net.parameters()),
        noise_multiplier=0,
        max_grad_norm=clipped_sums.CLIP,
        expected_batch_size=len(ids),
        loss_reduction="sum",
    )

    def run() -> Result:
        F.cross_entropy(wrapped(ids), labels, reduction="sum").backward()
        optimizer.clip_and_accumulate()
        sums = {name: param.summed_grad for name, param in net.named_parameters()}
        optimizer.zero_grad(set_to_none=True)
        return sums

    return run


def _sums(result: Result) -> Result:
    """Leave out the norms, and the keys' biases, whose gradient is nothing but rounding."""
    return {name: t for name, t in result.items() if name != "norms" and "key.bias" not in name}


def bert(device: torch.device) -> Workload:
    net = _Classifier().to(device)
    ids = torch.randint(1, 30_000, (16, 1, 32), device=device)
    batches = ids, torch.randint(2, (16, 1), device=device)
    builders = {
        "loop": clipped_sums.loop,
        "ours": clipped_sums.ours,
        "opacus": with_hooks,
        "opacus-ghost": clipped_sums.ghost,
    }
    contenders = {
        name: Contender(partial(build, net, batches), read=_sums)
        for name, build in builders.items()
    }
    return Workload("BERT, 6 layers of 384, all 23M weights, 16 texts x 32 tokens", contenders)


WORKLOADS = {"private-bert": bert}
