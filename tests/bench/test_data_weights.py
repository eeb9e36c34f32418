"""Small versions of the language models' workloads, in float64, with attention in tiles."""

import copy
import dataclasses

import pytest
import torch
import transformers
from torch.testing import assert_close

from bench import data_weights
from diffparams._ops.attention import rules, tiled
from diffparams._ops.attention.tiles import TileSize
from diffparams._utils import numerics as _numerics
from tests import oracles

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def _as_if_large(monkeypatch):
    monkeypatch.setattr(rules, "_LEAST_SCORES_ON_CPU", 1)
    monkeypatch.setattr(tiled, "_TILE_ON_CPU", TileSize(queries=4, scores=256))
    monkeypatch.setattr(_numerics, "LARGE", 16)
    monkeypatch.setattr(data_weights, "LR", 0.01)


def job(kind, dropout=0.0):
    sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
    if kind == "llama":
        config = transformers.LlamaConfig(intermediate_size=16, num_key_value_heads=1, **sizes)
    else:
        rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
        config = transformers.GPT2Config(n_positions=8, **sizes, **rates)
    net = transformers.AutoModelForCausalLM.from_config(config).double().train()
    tokens = torch.randint(20, (3, 2, 2, 8))
    return data_weights.Job(net, data_weights.next_token, tokens[1:], tokens[0, 0])


def recomputing(job):
    net = copy.deepcopy(job.net)
    net.gradient_checkpointing_enable()
    return dataclasses.replace(job, net=net)


# Llama's norms compute in float32 whatever their dtype.
@pytest.mark.parametrize(("kind", "tolerance"), [("llama", 1e-4), ("gpt2", 1e-9)])
def test_the_meta_gradient_is_that_of_plain_autograd(kind, tolerance):
    plain = job(kind)
    expected = data_weights.replay(plain)
    assert_close(data_weights.training(plain, 2)()["loss"], expected["loss"])
    for own, slots in ((plain, 1), (recomputing(plain), None)):
        found = data_weights.ours(own, slots)["weights"]
        assert (found - expected["weights"]).norm() < tolerance * expected["weights"].norm()


def test_with_dropout_it_is_the_slope_of_the_loss():
    own = recomputing(job("gpt2", dropout=0.2))
    weights = own.ones()
    own.ones = lambda: weights

    def run():
        torch.manual_seed(1)
        return data_weights.ours(own, None)

    (way,) = oracles.random_direction([weights])
    slope = oracles.finite_difference(lambda: run()["loss"], [weights], [way])
    assert_close((run()["weights"] * way).sum(), slope, rtol=1e-5, atol=0)
