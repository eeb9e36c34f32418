"""transformers and peft, from tiny configs: nothing is downloaded."""

import functools

import peft
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import diffparams as dp
from diffparams._model.gradient import Objective
from diffparams._model.gradient_terms import gradient_terms
from diffparams._model.vectorise import ClientInputs, vmapped
from diffparams._utils.call_context import CallContext
from tests import oracles
from tests.attribution.cases import directions, hessian_products
from tests.clients.cases import as_matrix
from tests.closed import verbs
from tests.models import FULL

SIZES = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
TEXT = SIZES | {"vocab_size": 11, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = TEXT | {"num_key_value_heads": 1, "head_dim": 4}
SEQUENCES = {"vocab_size": 11, "d_model": 8, "decoder_start_token_id": 1, "pad_token_id": 0}
_STACK = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
BART = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in _STACK.items()}


def tokens(seed, classes=False):
    """What a tokenizer returns, with labels; each example has its own length."""
    rng = torch.Generator(torch.get_default_device()).manual_seed(seed)
    mask = torch.arange(5) < torch.randint(2, 6, (3, 1), generator=rng)
    ids = torch.randint(3, 11, (3, 5), generator=rng) * mask
    labels = ids[:, 0] % 2 if classes else ids.masked_fill(~mask, -100)
    return hf.BatchEncoding({"input_ids": ids, "attention_mask": mask.long(), "labels": labels})


def sentences(seed):
    return tokens(seed, classes=True)


def images(seed):
    rng = torch.Generator(torch.get_default_device()).manual_seed(seed)
    pixels, labels = torch.randn(3, 3, 8, 8, generator=rng), torch.randint(2, (3,), generator=rng)
    return hf.BatchFeature({"pixel_values": pixels, "labels": labels})


CAUSAL, CLASSIFIER = hf.AutoModelForCausalLM, hf.AutoModelForSequenceClassification
SEQ2SEQ, VISION = hf.AutoModelForSeq2SeqLM, hf.AutoModelForImageClassification
ARCHITECTURES = {
    "gpt2": (CAUSAL, TEXT, tokens),
    "llama": (CAUSAL, GROUPED, tokens),
    "mistral": (CAUSAL, GROUPED | {"sliding_window": 2}, tokens),
    "qwen3": (CAUSAL, GROUPED, tokens),
    "gemma2": (CAUSAL, GROUPED, tokens),
    "gpt_neox": (CAUSAL, TEXT | {"rotary_pct": 1.0}, tokens),
    "opt": (CAUSAL, TEXT | {"ffn_dim": 8, "word_embed_proj_dim": 8}, tokens),
    "bert": (CLASSIFIER, TEXT, sentences),
    "roberta": (CLASSIFIER, TEXT, sentences),
    "distilbert": (CLASSIFIER, TEXT | {"hidden_dim": 8}, sentences),
    "t5": (SEQ2SEQ, SEQUENCES | {"d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}, tokens),
    "bart": (SEQ2SEQ, SEQUENCES | BART, tokens),
    "vit": (VISION, SIZES | {"image_size": 8, "patch_size": 4}, images),
    "resnet": (VISION, {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}, images),
}


def build(name, **options):
    auto, config, batch = ARCHITECTURES[name]
    net = auto.from_config(hf.AutoConfig.for_model(name, **config), **options)
    return net.eval(), [batch(seed) for seed in range(2)]


def loss(net, batch):
    return net(**batch).loss


def assert_near(actual, expected):
    actual, expected = oracles.flat(actual), oracles.flat(expected)
    assert (actual - expected).norm() <= 2e-4 * expected.norm()


def plain_meta_gradient(net, support, query, lr):
    """Second order by plain autograd, which cannot differentiate the fused attention twice."""
    params = oracles.trainable(net)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        grads = torch.autograd.grad(
            loss(net, support), list(params.values()), create_graph=True, materialize_grads=True
        )
        new = {name: p - lr * g for (name, p), g in zip(params.items(), grads, strict=True)}
        value = torch.func.functional_call(net, new, (), dict(query)).loss
    return torch.autograd.grad(value, list(params.values()), materialize_grads=True)


def assert_vectorised_and_right(net, each, **options):
    _, expected = oracles.plain_client_grads(loss, net, each)
    batches, params = dp.stack(each), list(oracles.trainable(net).values())
    with CallContext() as call:
        found = dp.client_grads(loss, net, batches, **options)
        tasks = dp.maml(loss, net, dp.updaters.SGD(0.05), batches, dp.stack(each[::-1]), **options)
    assert not call.slow_ops
    assert list(found.grads) == list(expected)
    assert_near(found.grads, expected)
    meta = [plain_meta_gradient(net, *pair, 0.05) for pair in (each, each[::-1])]
    actual = torch.autograd.grad(tasks.losses.sum(), params, materialize_grads=True)
    assert_near(actual, list(map(torch.add, *meta)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gradients_and_meta_gradients_match_a_loop(name):
    assert_vectorised_and_right(*build(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_training_mode_stays_vectorised(name):
    net, each = build(name)
    found = dp.client_grads(loss, net.train(), dp.stack(each))
    assert found.norms().isfinite().all()
    assert found.norms().all()


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_eager_attention_works_too(name):
    assert_vectorised_and_right(*build(name, attn_implementation="eager"))


def with_lora(name, **options):
    net, each = build(name)
    config = peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=name == "gpt2", **options)
    return peft.get_peft_model(net, config).eval(), each


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"task_type": "CAUSAL_LM"}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"]}),
        ("llama", {"use_dora": True}),
        ("bert", {"task_type": "SEQ_CLS"}),
    ],
)
def test_lora_adapters_alone_get_gradients(name, options):
    net, each = with_lora(name, **options)
    assert_vectorised_and_right(net, each)
    names = dp.functional(net).params
    assert all("lora_" in name or "modules_to_save" in name for name in names)


def test_clients_with_their_own_adapters_share_the_frozen_model():
    net, each = with_lora("gpt2")
    model = dp.functional(net)
    sgd = functools.partial(torch.optim.SGD, lr=0.5)
    trained = [oracles.plain_training(loss, net, sgd, [batch])[0] for batch in each]
    stack = dp.stack([model.replace(params=oracles.trainable(own)) for own in trained])
    assert_close(stack.frozen, model.frozen)
    found = dp.client_grads(loss, stack, dp.stack(each))
    assert_near(found.grads, oracles.plain_client_grads(loss, trained, each)[1])


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_lora(reentrant):
    net, each = with_lora("llama")
    _, expected = oracles.plain_client_grads(loss, net, each)
    net.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    batches = dp.stack(each)
    assert_near(dp.client_grads(loss, net, batches).grads, expected)
    with torch.no_grad():
        assert_near(dp.gradient(loss, net, each[0]).grads, [g[0] for g in expected.values()])
    losses = dp.maml(loss, net, dp.updaters.SGD(0.0), batches, batches).losses
    meta = torch.autograd.grad(losses.sum(), list(oracles.trainable(net).values()))
    assert_near(meta, [grads.sum(0) for grads in expected.values()])


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_a_model_output_is_stacked_as_aux(name):
    def with_output(net, batch):
        assert isinstance(batch, hf.BatchEncoding)
        output = net(
            **batch, output_hidden_states=True, **{"use_cache": False} if name == "gpt2" else {}
        )
        return output.loss, output

    net, each = build(name)
    aux = dp.client_grads(with_output, net, dp.stack(each), has_aux=True).aux
    expected = with_output(net, each[1])[1]
    assert type(aux) is type(expected)
    assert_close(aux.logits[1], expected.logits.detach())
    assert_close(aux.hidden_states[-1][1], expected.hidden_states[-1].detach())


@pytest.mark.parametrize("name", ["llama", "t5"] if FULL else ["llama"])
def test_check_passes_in_spite_of_casts_to_float32(name):
    net, each = build(name)
    report = dp.check(loss, net.train(), each[0])
    assert (report.ok, report.vectorised, report.compilable) == (True, True, True), report


if FULL:

    def test_lora_compiles():
        assert_vectorised_and_right(*with_lora("llama"), compile=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5", "lora"])
def test_features_and_curvature_match_plain_autograd(name):
    net, each = with_lora("gpt2") if name == "lora" else build(name)
    grads, vectors = oracles.plain_client_grads(loss, net, each)[1], directions(net, 2)
    rows, batches, sketch = as_matrix(grads), dp.stack(each), dp.Sketch(16)
    found = dp.client_stats(loss, net, batches, dot=vectors, sketch=sketch, squares=True, vmap=True)
    assert_near([found.dots], [rows @ as_matrix(vectors).T])
    assert_near([found.sketch], [sketch(grads, axes=1)])
    assert_near(found.squares, [rows.square().sum(0)])
    expected = hessian_products(net, each, as_matrix(vectors), loss)
    assert_near([as_matrix(dp.curvature(loss, net, batches).matvec(vectors))], [expected])
    options = {"kind": "kfac", "mask": lambda batch: batch["attention_mask"]}
    one, other = (dp.curvature(loss, net, batches, vmap=v, **options) for v in (True, False))
    assert_near(one.matvec(vectors), other.matvec(vectors))


@pytest.mark.accelerator
@pytest.mark.parametrize("adapters", [False, True])
def test_a_tied_head_conv1d_and_adapters_stay_factored(adapters):
    net, each = with_lora("gpt2") if adapters else build("gpt2")
    chunk = ClientInputs(model=dp.functional(net), batch=dp.stack(each))
    with CallContext(), torch.no_grad():
        found = vmapped(
            functools.partial(gradient_terms, factored=True), chunk, Objective(loss)
        ).terms
    pairs = zip(chunk.model.params.values(), found, strict=True)
    kinds = {type(term).__name__ for param, own in pairs if param.ndim == 2 for term in own}
    assert kinds == ({"LowRank"} if adapters else {"LowRank", "Rows", "Tied"})


def preference_loss(net, batch):
    """DPO between the first two texts, with the model without its adapters as the reference."""

    def log_likelihoods():
        ids = batch["input_ids"]
        log_probs = net(input_ids=ids, use_cache=False).logits[:, :-1].log_softmax(-1)
        return log_probs.gather(-1, ids[:, 1:, None]).sum((1, 2))

    ratios = log_likelihoods()
    with net.disable_adapter():
        ratios = ratios - log_likelihoods()
    return -torch.nn.functional.logsigmoid(ratios[0] - ratios[1])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"compile": True}], ids=str)
def test_dpo_with_the_adapters_turned_off_for_the_reference(options):
    def make():
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(build("opt")[0], config)

    verbs.assert_right(preference_loss, make, [tokens(0), tokens(1)], tol=1e-4, **options)


@pytest.mark.slow
def test_switch_transformers_loop_over_their_experts():
    sizes = {"d_kv": 4, "d_ff": 8, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 2}
    sparse = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_experts": 3}
    net = SEQ2SEQ.from_config(hf.SwitchTransformersConfig(**SEQUENCES, **sizes, **sparse))
    net, each = net.float().eval(), [tokens(0), tokens(1)]
    _, expected = oracles.plain_client_grads(loss, net, each)
    with pytest.warns(UserWarning, match="in a loop"):
        assert_near(dp.client_grads(loss, net, dp.stack(each)).grads, expected)
    with pytest.warns(UserWarning, match="in a loop"):
        tasks = dp.maml(loss, net, dp.updaters.SGD(0.05), dp.stack(each), dp.stack(each[::-1]))
    # The router calls `to()`, which in plain torch reads `.grad` of the adapted weights.
    with pytest.warns(UserWarning, match="not a leaf"):
        meta = [plain_meta_gradient(net, *pair, 0.05) for pair in (each, each[::-1])]
    actual = torch.autograd.grad(tasks.losses.sum(), list(net.parameters()), materialize_grads=True)
    assert_near(actual, list(map(torch.add, *meta)))
