"""Adam and SGD step in place where no graph is kept. That must show in no result or argument."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import diffparams as dp
from tests.oracles import plain_training
from tests.zoo import CASES

adams = st.fixed_dictionaries(
    {
        "lr": st.sampled_from([0.01, 0.1]),
        "betas": st.sampled_from([(0.9, 0.999), (0.0, 0.5), (0.9, 0.5)]),
        "eps": st.sampled_from([1e-6, 1e-2]),
        "weight_decay": st.sampled_from([0.0, 0.5]),
    }
)

sgds = st.fixed_dictionaries(
    {
        "lr": st.sampled_from([0.01, 0.1]),
        "momentum": st.sampled_from([0.0, 0.5, 0.9]),
        "weight_decay": st.sampled_from([0.0, 0.5]),
    }
)
nesterovs = sgds.filter(lambda sgd: sgd["momentum"]).map(lambda sgd: sgd | {"nesterov": True})


@pytest.mark.parametrize(
    ("name", "settings"),
    [("Adam", adams), ("AdamW", adams), ("SGD", sgds), ("SGD", nesterovs)],
    ids=["Adam", "AdamW", "SGD", "Nesterov"],
)
@given(
    data=st.data(),
    kind=st.sampled_from(["mlp", "cnn", "unused_params", "tied_weights"]),
    vmap=st.booleans(),
)
@torch.no_grad()
def test_members_take_torchs_steps_and_leave_their_arguments_alone(
    name, settings, data, kind, vmap
):
    members = data.draw(st.lists(settings, min_size=2, max_size=3))
    case = CASES[kind]()
    batch = case.batch(4, 0)
    updaters = dp.stack([getattr(dp.updaters, name)(**options) for options in members])
    run = functools.partial(
        dp.adapt, case.loss, updater=updaters, batch=dp.shared(batch), vmap=vmap
    )

    first = run(case.model, steps=2)
    before = dp.detach((first.model.params, first.state))
    second = run(first.model, steps=2, state=first.state)
    assert_close((first.model.params, first.state), before, rtol=0, atol=0)
    for member, options in zip(second.model, members, strict=True):
        optimizer = functools.partial(getattr(torch.optim, name), **options)
        with torch.enable_grad():
            expected, _ = plain_training(case.loss, case.model, optimizer, [batch] * 4)
        assert_close(member.state_dict(), expected.state_dict())


@pytest.mark.parametrize("updater", [dp.updaters.Adam(0.1), dp.stack([dp.updaters.Adam(0.1)] * 2)])
def test_shared_gradients_views_of_weights_and_scalars_come_out_as_with_a_graph(updater):
    tensors = {"a": torch.ones(2), "b": torch.ones(2), "scalar": torch.tensor(2.0).double()}

    def loss(tensors, _):
        return (tensors["a"] + tensors["b"]).sum() * tensors["scalar"], tensors["a"][:1]

    def run():
        adapted = dp.adapt(loss, tensors, updater, None, steps=3, has_aux=True)
        return adapted.model, adapted.state, adapted.losses, adapted.aux

    with torch.no_grad():
        found = run()
    assert_close(found, run(), rtol=1e-5, atol=1e-6)


@torch.no_grad()
def test_a_state_of_another_updater_is_refused():
    adams = dp.stack([dp.updaters.Adam(0.1)] * 2)
    state = dp.updaters.SGD(0.1, momentum=0.5).init({"w": torch.ones(2)})
    with pytest.raises(ValueError, match="exp_avg"):
        dp.adapt(lambda tree, _: tree["w"].sum(), {"w": torch.ones(2)}, adams, None, state=state)
