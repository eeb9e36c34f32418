"""FedAvg on MNIST: McMahan et al. 2017 (arXiv 1602.05629), Table 1, the rounds to 97%.

Run with `python -m bench.reproduce.fedavg --data DIR`. The paper does not give its learning rates.
Ours were fixed before any run; the test set only says when to stop, as it does in the paper.
"""

from __future__ import annotations

import torch
from tqdm import trange

import diffparams as dp
from bench.models import Batch, cross_entropy, mlp
from bench.reproduce import mnist
from diffparams._tools.demo import data

CLIENTS, CHOSEN, GOAL = 100, 10, 0.97
SETTINGS = {
    # name: (IID, batch size, learning rate, rounds between tests, published rounds)
    "iid-10": (True, 10, 0.1, 1, 87),
    "non-iid-10": (False, 10, 0.1, 2, 664),
    "iid-full": (True, 600, 0.3, 10, 1474),
    "non-iid-full": (False, 600, 0.3, 10, 1796),
}


def partition(labels: torch.Tensor, iid: bool) -> torch.Tensor:
    """Each client's examples: at random, or two shards of the examples sorted by label."""
    if iid:
        return torch.randperm(len(labels)).view(CLIENTS, -1)
    shards = labels.argsort(stable=True).view(2 * CLIENTS, -1)
    return shards[torch.randperm(len(shards))].view(CLIENTS, -1)


def rounds_to_goal(training: Batch, test: Batch, setting: str, most: int) -> int | None:
    iid, size, lr, every, _ = SETTINGS[setting]
    owned, sgd = partition(training[1], iid), dp.updaters.SGD(lr)
    model = dp.functional(mlp(784, 200, 200, 10))
    for done in trange(1, most + 1, desc=setting, disable=None):
        chosen = owned[torch.randperm(CLIENTS)[:CHOSEN]]
        order = chosen.gather(1, torch.rand(chosen.shape).argsort(1)).view(CHOSEN, -1, size)
        epoch = dp.per_step((training[0][order], training[1][order]))
        model = dp.federated_round(cross_entropy, model, sgd, epoch).model
        if done % every == 0 and mnist.accuracy(model, test) >= GOAL:
            return done
    return None


def main() -> None:
    parser = mnist.parser(__doc__)
    parser.add_argument("--settings", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    parser.add_argument("--rounds", type=int, default=3000, help="when to give up")
    options = parser.parse_args()
    training, test = data.mnist(options.data)
    for setting in options.settings:
        with mnist.timed_run(options.seed):
            found = rounds_to_goal(training, test, setting, options.rounds)
            ours = found or f"more than {options.rounds}"
            print(f"{setting}: {ours} rounds to {GOAL:.0%}; published {SETTINGS[setting][-1]}")


if __name__ == "__main__":
    main()
