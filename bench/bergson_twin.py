"""bergson's MAGIC trainer on a job of `data_weights`. It needs an environment of its own."""

from __future__ import annotations

import copy
import tempfile
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.workload import Result, Run

if TYPE_CHECKING:
    from bench.data_weights import Job


class _Weighted(nn.Module):
    """Its trainer calls a model with a batch's entries, and takes a loss back."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.net, self.loss = copy.deepcopy(job.net), job.loss

    def forward(self, input_ids: Tensor, example_weight: Tensor, **_: Any) -> Tensor:
        return self.loss(self.net, (input_ids, example_weight))


class _Stream:
    def __init__(self, job: Job) -> None:
        self.data, self.weights, self.device = job.data, job.ones(), job.data.device

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, step: int) -> dict[str, Tensor]:
        x, weights = self.data[step].flatten(0, 1), self.weights[step].flatten()
        # The mask only tells it each micro-batch's share of the loss.
        return {"input_ids": x, "example_weight": weights, "shift_loss_mask": x.new_ones(len(x))}


def magic(job: Job, **adamw: Any) -> Run:
    """Every state goes to disk, and the forward steps are in place, as its command line has it."""
    import torchopt
    from bergson.magic import BackwardState, Trainer

    def run() -> Result:
        model, stream = _Weighted(job), _Stream(job)
        trainer, state = Trainer.initialize(model, torchopt.adamw(eps_root=1e-36, **adamw))
        options = {"inplace": True, "save_mode": "all", "grad_accum_steps": job.data.shape[1]}
        with tempfile.TemporaryDirectory() as folder, sdpa_kernel(SDPBackend.MATH):
            state = trainer.train(state, stream, save_dir=folder, **options)
            with state.activate(model) as params:
                value = job.losses(model.net, job.held_out).mean()
                seeds = dict(
                    zip(params, torch.autograd.grad(value, [*params.values()]), strict=True)
                )
            moments = state.differentiable_tensors()[len(seeds) :]
            last = BackwardState(seeds, [*map(torch.zeros_like, moments)], 0 * stream.weights.data)
            del seeds, moments, params
            found = trainer.backward(folder, stream, last, state, **options)
        return {"loss": value.detach(), "weights": found.weight_grads}

    return run
