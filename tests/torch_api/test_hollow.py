"""The private names behind a tensor that has no memory."""

import pytest
import torch
from torch import nn

from diffparams._torch import functorch
from diffparams._torch.hollow import HollowTensor


def hollow():
    return HollowTensor.of_shape((3, 2), torch.float64, torch.device("cpu"))


def test_a_hollow_tensor_has_its_facts_and_a_storage_of_its_own():
    first, second = hollow(), hollow()
    with first.answering_facts():
        assert (first.shape, first.dtype) == ((3, 2), torch.float64)
        assert functorch.storage_id(first) != functorch.storage_id(second)


@pytest.mark.parametrize("read", [torch.sin, torch.func.grad(torch.sum), torch.vmap(torch.sin)])
def test_no_kernel_reads_a_hollow_tensor(read):
    with HollowTensor.answering_facts(), pytest.raises(RuntimeError, match="has no memory"):
        read(hollow())


def test_a_hollow_tensor_can_pose_as_a_parameter():
    tensor = hollow()
    assert not isinstance(tensor, nn.Parameter)
    tensor.pose_as_parameter()
    assert isinstance(tensor, nn.Parameter)
