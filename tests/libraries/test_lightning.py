"""A LightningModule's `training_step`, with `self.log`, as the loss during a trainer's `fit`."""

import copy
import warnings

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import diffparams as dp
from tests import oracles
from tests.closed.verbs import LR, data, fallbacks, fresh, mlp, squares

pytestmark = [pytest.mark.cpu, pytest.mark.slow]


def meta_gradient(loss, net, batches, **options):
    sgd, method = dp.updaters.SGD(LR), dp.methods.Checkpoint()
    tasks = dp.maml(loss, net, sgd, batches, batches, steps=3, method=method, **options)
    return oracles.flat(torch.autograd.grad(tasks.losses.sum(), list(net.parameters())))


def test_training_step_is_vectorised_and_compiled_and_leaves_the_logs_alone():
    with warnings.catch_warnings(action="ignore"):
        lightning = pytest.importorskip("lightning")
    batches, losses, checks = data(), [], []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = fresh(lambda: mlp(3, 4, 2))

        def training_step(self, batch):
            value = squares(self.net, batch)
            self.log("loss", value, on_step=False, on_epoch=True)
            return value

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), LR)

        def on_train_batch_end(self, outputs, batch, index):
            losses.append(outputs["loss"])
            plain, stacked = copy.deepcopy(self.net), dp.stack(batches)
            _, expected = oracles.plain_client_grads(squares, plain, batches)
            for options in ({}, {"compile": True}):
                found = dp.client_grads(Module.training_step, self, stacked, **options)
                assert_close(oracles.flat(found.grads), oracles.flat(expected))
                found = meta_gradient(Module.training_step, self, stacked, **options)
                assert_close(found, meta_gradient(squares, plain, stacked))
                checks.append(options)

    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    with fallbacks() as said:
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **dict.fromkeys(off, False))
        trainer.fit(Module(), DataLoader(batches[:2], batch_size=None))
    assert (said, len(checks)) == ([], 4)
    assert_close(trainer.callback_metrics["loss"], torch.stack(losses).mean())
