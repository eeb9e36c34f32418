"""Learn a weight for each of 5,000 MNIST examples, half of them mislabelled, through training.

python -m bench.reproduce.label_noise --data DATA_FOLDER
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from sklearn.metrics import precision_recall_fscore_support, roc_auc_score
from torch import Tensor, nn

import diffparams as dp
from bench import models
from bench.models import Batch
from bench.reproduce import mnist
from diffparams._tools.demo import data

EXAMPLES, TRUSTED = 5000, 1000
STEPS, BATCH, ROUNDS = 1000, 50, 30


def loss(net: nn.Module, rows: Tensor, noisy: Batch, weights: Tensor) -> Tensor:
    losses = F.cross_entropy(net(noisy[0][rows]), noisy[1][rows], reduction="none")
    return (weights[rows] * losses).mean()


def train(noisy: Batch, weights: Tensor) -> dp.Model:
    """A new network after ten epochs, as a differentiable function of the examples' weights."""
    epochs = [torch.randperm(EXAMPLES) for _ in range(STEPS * BATCH // EXAMPLES)]
    rows = dp.per_step(torch.cat(epochs).view(STEPS, BATCH))
    net = dp.detach(models.mlp(784, 32, 10, activation=nn.Tanh))
    options = {"args": (noisy, weights), "method": dp.methods.Checkpoint(), "compile": True}
    return dp.adapt(loss, net, dp.updaters.SGD(0.3), rows, **options).model


def main() -> None:
    options = mnist.parser(__doc__).parse_args()
    with mnist.timed_run(options.seed):
        (x, y), test = data.mnist(options.data)
        mine, trusted = torch.randperm(len(x))[: EXAMPLES + TRUSTED].split([EXAMPLES, TRUSTED])
        wrong = torch.arange(EXAMPLES) < EXAMPLES // 2
        noisy = x[mine], (y[mine] + wrong * torch.randint(1, 10, (EXAMPLES,))) % 10

        logits = torch.zeros(EXAMPLES, requires_grad=True)
        optimizer = torch.optim.Adam([logits], 0.3)
        for number in range(1, ROUNDS + 1):
            optimizer.zero_grad()
            value = models.cross_entropy(train(noisy, logits.sigmoid()), (x[trusted], y[trusted]))
            value.backward()
            optimizer.step()
            print(f"round {number}: loss on the trusted examples {value:.3f}", flush=True)

        learned = logits.detach().sigmoid()
        scores = precision_recall_fscore_support(wrong, learned < 0.5, average="binary")
        print(f"finding the bad labels: AUC {roc_auc_score(wrong, -learned):.3f}")
        print("a weight under 0.5: precision {:.3f}, recall {:.3f}".format(*scores))
        cases = {
            "before": torch.full((EXAMPLES,), 0.5),
            "after": learned,
            "oracle": 1.0 - 1.0 * wrong,
        }
        for name, weights in cases.items():
            found = torch.tensor([mnist.accuracy(train(noisy, weights), test) for _ in range(5)])
            print(f"test accuracy {name}: {found.mean():.1%} +- {found.std():.1%} (5 trainings)")


if __name__ == "__main__":
    main()
