"""The objects whose states lie in `celo_and_sketch.pt`. It uses only the API of 83b8f05.

With that release installed, `python -m tests.stored.later_cases FILE` writes them again.
"""

import sys

import torch

import diffparams as dp
from tests.stored import cases

SKETCHES = {"default": {"size": 16}, "seeded": {"size": 7, "seed": 3}}


def sketched(options):
    """Three clients' sketches, on a model with a table, a convolution and linear maps."""
    shapes = {"table": (5, 4), "kernel": (2, 1, 2, 2), "weight": (3, 6), "bias": (3,)}
    net = torch.nn.ParameterDict()
    for name, shape in shapes.items():
        net[name] = torch.arange(torch.Size(shape).numel()).double().view(shape).cos()

    def loss(net, ids):
        image = torch.conv2d(net["table"][ids][None, None], net["kernel"])
        return torch.nn.functional.linear(image.view(1, 6), net["weight"], net["bias"]).sin().sum()

    ids = torch.tensor([[0, 1], [2, 2], [4, 3]])
    return dp.client_stats(loss, net, ids, sketch=dp.Sketch(**options)).sketch


def saved():
    """Celo's state after two steps and the step that follows, and some sketches."""
    torch.manual_seed(0)
    celo = dp.updaters.Celo.pretrained().double()
    params = dp.detach(dp.functional(cases.network())).params
    state = celo.init(params)
    for _ in range(2):
        params, state = cases.updated(celo, state, params)
    following = cases.updated(celo, state, params)
    return {
        "celo": {
            "state_dict": celo.state_dict(),
            "params": params,
            "state": state,
            "next": following,
        },
        "sketches": {name: sketched(options) for name, options in SKETCHES.items()},
    }


if __name__ == "__main__":
    torch.save(saved(), sys.argv[1])
