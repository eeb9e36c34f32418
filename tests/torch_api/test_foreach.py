import torch
from torch.testing import assert_close

from diffparams._torch import foreach


def test_lists_of_tensors_are_changed_in_place():
    targets = [torch.ones(2), torch.ones(3, 1, dtype=torch.float64)]
    foreach.mul_(targets, 3.0)
    foreach.add_(targets, [torch.ones(2), torch.ones(1).expand(3, 1)], alpha=-0.5)
    foreach.add_([], [])
    assert_close(targets, [torch.full((2,), 2.5), torch.full((3, 1), 2.5, dtype=torch.float64)])
