"""What a user sees in a real kernel of Jupyter's."""

import re

import pytest
from jupyter_client.manager import start_new_kernel

pytestmark = [pytest.mark.slow, pytest.mark.cpu]

SET_UP = """
import torch
from torch import nn
import diffparams as dp

net = nn.Sequential(*[nn.Linear(4, 4) for _ in range(6)])
x = torch.randn(8, 2, 4)
"""


@pytest.fixture(scope="module")
def kernel():
    manager, client = start_new_kernel(kernel_name="python3")
    try:
        assert run(client, SET_UP) == {}
        yield client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def run(kernel, code):
    """From each kind of output of a cell to its content."""
    outputs = {}

    def collect(message):
        if message["msg_type"] not in ("status", "execute_input"):
            outputs[message["msg_type"]] = message["content"]

    kernel.execute_interactive(code, output_hook=collect, stop_on_error=False, timeout=120)
    return outputs


def test_a_typo_shows_the_cell_and_the_loss_and_names_the_client(kernel):
    run(kernel, "def typo(net, x):\n    return net(x).sum() * misspelt")
    error = run(kernel, "dp.client_grads(typo, net, x)")["error"]
    printed = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error["traceback"]))
    assert "return net(x).sum() * misspelt" in printed
    assert "This happened for client 0." in printed
    assert "File " not in printed


def test_a_warning_names_the_cell(kernel):
    run(kernel, "def branching(net, x):\n    return net(x).sum() if x.sum() > 0 else net(-x).sum()")
    printed = run(kernel, "dp.client_grads(branching, net, x, chunk_size=8);")["stream"]["text"]
    assert re.search(r"Cell In\[\d+\], line 2 runs in a loop", printed)


def test_a_results_long_dict_shows_as_a_tree_and_other_dicts_as_before(kernel):
    run(kernel, "found = dp.client_grads(lambda net, x: net(x).sum(), net, x)")
    for code, shape in [("found.grads", "[8, 4, 4]"), ("found.sum()", "[4, 4]")]:
        data = run(kernel, code)["execute_result"]["data"]
        assert shape in data["text/html"]
        assert data["text/plain"].count(shape) == 6
        assert "tensor(" not in data["text/plain"]

    data = run(kernel, "{name: torch.ones(1) for name in found.grads}")["execute_result"]["data"]
    assert list(data) == ["text/plain"]
    assert data["text/plain"].startswith("{'0.weight': tensor([1.]),\n")
    own = "class Own(dict):\n  def _repr_mimebundle_(self, **_): return {'text/html': 'own'}\nOwn()"
    assert run(kernel, own)["execute_result"]["data"]["text/html"] == "own"


@pytest.mark.parametrize("start", ['model.params["3', "gradient.model.params['3.", 'net_of["3'])
def test_the_names_of_parameters_complete(kernel, start):
    run(kernel, "model = dp.functional(net); net_of = dict(net.named_parameters())")
    run(kernel, "gradient = dp.gradient(lambda net, x: net(x).sum(), net, x)")
    reply = kernel.complete(start, reply=True, timeout=60)["content"]
    lines = {start[: reply["cursor_start"]] + match for match in reply["matches"]}
    assert {line.partition("3")[2] for line in lines} == {".weight", ".bias"}
    assert all(line.startswith(start) for line in lines)
