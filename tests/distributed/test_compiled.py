"""`compile=True` in a group. Tracing is slow, so the model is tiny and one of two ranks is idle."""

import pytest
import torch
from torch import nn

import diffparams as dp
from tests import oracles
from tests.distributed.cases import cut, data, loss, same, share, taken_grads


def compiled_is_like_one_process(group, verb):
    net, batches, lr = nn.Linear(3, 2), data(), nn.Parameter(torch.tensor(0.1))
    sgd = dp.updaters.SGD(lr)

    def run(batches, **options):
        torch.manual_seed(1)
        if verb == "client_stats":
            return dp.client_stats(loss, net, batches, clip=1.0, gram=True, **options)
        if verb == "PES":
            step, args = lambda x, _, rate: (rate * x, x.square()), (lr,)
            pes = dp.PES(step, torch.ones(()), args=args, particles=6, sigma=0.1, **options)
            return pes.advance(length=3)
        if verb == "maml":
            found = dp.maml(loss, net, sgd, batches, batches, **options).losses
        elif verb == "client_grads":
            grads = dp.client_grads(loss, net, batches, create_graph=True, **options)
            found = oracles.flat(grads.mean())
        else:
            options |= {"steps": 2, "create_graph": True}
            found = dp.ravel(dp.federated_round(loss, net, sgd, batches, **options).model)[0]
        found.square().mean().backward()
        return found, taken_grads(*net.parameters(), lr)

    same(run(cut(batches, share(group, "first idle")), compile=True, group=group), run(batches))


@pytest.mark.parametrize("verb", ["client_grads", "client_stats", "federated_round", "maml", "PES"])
def test_compiled_results_and_gradients_are_those_of_one_process(pools, verb):
    pools[2].run(compiled_is_like_one_process, verb=verb)
