"""A verb launches about as many kernels as `vmap` by hand does, and waits a fixed few times."""

import pytest

from bench import kernels


@pytest.fixture(autouse=True)
def _simulated_only(device):
    if device.type != "sim":
        pytest.skip("only the simulated device logs its launches")


@pytest.mark.parametrize("model", kernels.MODELS)
@pytest.mark.parametrize("job", ["client_grads", "clip", "maml", "round"])
def test_kernels_are_within_a_fifth_of_vmaps(job, model):
    ours, vmap = (kernels.count(job, model, form) for form in ("ours", "vmap"))
    assert len(vmap.launches) > 40
    assert len(ours.launches) <= 1.2 * len(vmap.launches)


@pytest.mark.parametrize("job", kernels.JOBS)
def test_the_host_does_not_wait_for_each_parameter(job):
    few, many = (kernels.count(job, model, "ours").waits for model in ("mlp", "decoder"))
    assert len(many) == len(few) <= 2


@pytest.mark.parametrize("model", kernels.MODELS)
@pytest.mark.parametrize("job", ["adam", "momentum"])
def test_a_step_has_few_more_kernels_than_that_of_torch_optim(job, model):
    ours, loop = (kernels.count(job, model, form) for form in ("ours", "loop"))
    assert len(ours.launches) <= 2 * len(loop.launches)
