import ast
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import diffparams as dp

PACKAGE = Path(dp.__file__).parent


def names_distributed(node):
    if isinstance(node, ast.Import | ast.ImportFrom):
        paths = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
        return any("torch.distributed" in path for path in paths)
    return isinstance(node, ast.Attribute) and node.attr == "distributed"


def test_one_module_of_the_library_touches_torch_distributed():
    # The demo is a user's program, which sets up its own process group.
    files = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "demo"]
    found = [p for p in files if any(map(names_distributed, ast.walk(ast.parse(p.read_text()))))]
    # SyncBatchNorm's rewrite only asks whether there are other processes.
    assert set(found) == {PACKAGE / "_map/distributed/collectives.py", PACKAGE / "_ops/layers.py"}


def test_a_wrapper_without_a_group_and_a_sharded_module_are_refused(group):
    def total(net, x):
        return net(x).sum()

    x, wrapped = torch.ones(2, 3, 4), nn.parallel.DistributedDataParallel(nn.Linear(4, 6))
    sgd = dp.updaters.SGD(0.1)
    for call in (
        lambda: dp.client_grads(total, wrapped, x),
        lambda: dp.client_stats(total, wrapped, x),
        lambda: dp.federated_round(total, wrapped, sgd, x),
        lambda: dp.maml(total, wrapped, sgd, x, x),
    ):
        with pytest.raises(TypeError, match="drift apart. Pass group="):
            call()
    torch.testing.assert_close(dp.evaluate(total, wrapped, x)[0], total(wrapped.module, x[0]))
    sharded = fully_shard(nn.Linear(4, 6), mesh=DeviceMesh.from_group(group, "cpu"))
    with pytest.raises(TypeError, match=r"sharded \(DTensor\)"):
        dp.client_grads(total, sharded, x)
