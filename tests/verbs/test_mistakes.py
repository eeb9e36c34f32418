"""A newcomer's mistakes raise errors whose advice works."""

import traceback

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset, default_collate

import diffparams as dp
from diffparams.methods import Checkpoint, Forward
from diffparams.updaters import SGD


def loss(net, batch):
    return F.cross_entropy(net(batch[0]), batch[1])


def batch(*lead):
    return torch.randn(*lead, 4), torch.randint(3, lead)


def text_loss(net, encoding):
    return net(**encoding, labels=encoding["input_ids"]).loss


@pytest.fixture
def net():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


@pytest.fixture
def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 20}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


VERBS = {
    "client_grads": dp.client_grads,
    "client_stats": dp.client_stats,
    "evaluate": dp.evaluate,
    "federated_round": lambda loss, net, data: dp.federated_round(loss, net, SGD(0.1), data),
    "maml": lambda loss, net, data: dp.maml(loss, net, SGD(0.1), data, data),
}
verbs = pytest.mark.parametrize("verb", VERBS.values(), ids=VERBS)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("parameters", r"model\.params\.values\(\)"),
        ("eval", r"replace\(training=False\)"),
        ("cuda", r"model\.to\("),
        ("generate", r"model\.run\(lambda net: net\.generate\(\.\.\.\)\)"),
        ("config", r"model\.run\(lambda net: net\.config\)"),
        ("lm_head", r"model\.run\(lambda net: net\.lm_head\)"),
        ("nonsense", r"'nonsense'\.$"),
    ],
)
def test_a_model_says_how_to_get_what_a_module_has(llama, name, advice):
    with pytest.raises(AttributeError, match=advice):
        getattr(dp.functional(llama), name)


def test_a_model_generates_as_its_error_advises(llama):
    options = {"inputs": torch.randint(20, (2, 3)), "max_new_tokens": 3, "pad_token_id": 0}
    ids, _ = dp.functional(llama).run(lambda net: net.generate(**options))
    assert torch.equal(ids, llama.generate(**options))


@verbs
def test_a_tokenizers_output_is_told_that_it_lacks_an_axis(verb, llama):
    ids = torch.randint(20, (3, 7))
    encoding = transformers.BatchEncoding({"input_ids": ids, "attention_mask": ids.sign() | 1})
    with pytest.raises(
        ValueError, match=r"(?s)shape \(7,\).*no batch axis.*examples\(batch\)"
    ) as info:
        verb(text_loss, llama, encoding)
    assert not any("transformers" in line for line in traceback.format_exception(info.value)[:-1])
    verb(text_loss, llama, dp.examples(encoding))


def test_a_bug_that_an_axis_would_not_cure_is_raised_as_itself(net):
    state = torch.get_rng_state()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        dp.client_grads(lambda net, x: net(x).sum(), net, torch.ones(3, 2, 5))
    assert torch.equal(state, torch.get_rng_state())


@verbs
@pytest.mark.parametrize("sizes", [(3, 5), (3, 3), (2, 2, 2)])
def test_a_list_of_clients_is_told_of_clients(verb, sizes, net):
    data = [batch(size) for size in sizes]
    with pytest.raises((ValueError, TypeError), match=r"pass clients\((batches|support)\)"):
        verb(loss, net, data)
    verb(loss, net, dp.clients(data))


def test_a_list_of_unequal_tensors_is_told_of_clients(net):
    with pytest.raises(ValueError, match=r"pass clients\(batches\)"):
        dp.client_grads(lambda net, x: net(x).sum(), net, [torch.ones(3, 4), torch.ones(5, 4)])


class Schedule(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, t):
        return self.table[t]


@pytest.mark.parametrize(
    "options", [{"method": Checkpoint()}, {"method": Forward()}, {"compile": True}]
)
def test_a_schedule_that_closes_over_its_table_is_told_to_be_a_module(options, net):
    table, data = torch.rand(4, requires_grad=True), batch(5)

    def slope(lr, **options):
        model = dp.adapt(loss, dp.detach(net), SGD(lr), data, steps=4, **options).model
        return torch.autograd.grad(loss(model, data), table)[0]

    with pytest.raises(RuntimeError, match="make the schedule an nn.Module"):
        slope(lambda t: table[t], **options)
    assert_close(slope(Schedule(table), **options), slope(lambda t: table[t]))


@pytest.mark.parametrize("rate", [torch.exp, lambda x: x.exp() + 0.01, lambda x: -x / 20])
@pytest.mark.parametrize("compile", [False, True])
def test_a_rate_from_an_earlier_meta_step_is_named(rate, compile, net):
    log_lr, data = torch.tensor(-2.0, requires_grad=True), batch(2, 5)
    sgd = SGD(rate(log_lr))

    def outer():
        return dp.maml(loss, net, sgd, data, data, compile=compile).losses.mean()

    outer().backward(retain_graph=True)
    outer().backward()
    torch.autograd.grad(outer(), list(net.parameters()))
    with pytest.raises(RuntimeError, match=r"updater's lr .* anew in each meta-step"):
        outer().backward()


def test_from_torch_refuses_the_zero_rate_of_a_warm_up(net):
    optimizer = torch.optim.AdamW(net.parameters(), 0.1)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    with pytest.raises(ValueError, match=r"warm-up.*lr=lambda step"):
        dp.updaters.from_torch(optimizer, net)
    adamw, state = dp.updaters.from_torch(optimizer, net, lr=lambda step: 0.1 * step / 10)
    losses = dp.adapt(loss, net, adamw, batch(5), steps=3, state=state).losses
    assert losses[0] == losses[1] > losses[2]


@pytest.mark.parametrize("wrap", [lambda loader: loader, dp.steps, dp.micro_batches])
def test_evaluate_is_told_at_once_to_join_a_loaders_batches(wrap, net):
    loader = DataLoader(TensorDataset(*batch(4)), batch_size=2)
    with pytest.raises(TypeError, match=r"default_collate\(list\(loader.dataset\)\)"):
        dp.evaluate(loss, net, dp.clients([wrap(loader)]))
    found = dp.evaluate(loss, net, dp.clients([default_collate(list(loader.dataset))]))
    assert_close(found[0], loss(net, loader.dataset.tensors))


@pytest.mark.parametrize(
    "make", [lambda: [3, 5], lambda: [batch(3), batch(5)], lambda: dp.clients([batch(3)])]
)
def test_take_says_how_to_pick_from_a_list(make):
    with pytest.raises((TypeError, ValueError), match=r"\[items\[i\] for i in ids\]"):
        dp.take(make(), [0])


def test_lists_results_and_whole_stacks_are_told_what_they_should_be(net):
    with pytest.raises(ValueError, match=r"torch\.tensor\(\)"):
        dp.evaluate(loss, net, batch(2, 3), client_args=([2, 3],))
    with pytest.raises(TypeError, match=r"Pass its \.grads"):
        dp.client_stats(loss, net, batch(2, 3), dot=dp.gradient(loss, net, batch(3)))
    with pytest.raises(ValueError, match=r"take\(local, ids\)"):
        dp.evaluate(loss, net, batch(2, 3), local={"2.bias": torch.zeros(50, 3)})
