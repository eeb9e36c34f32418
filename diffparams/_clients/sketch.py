"""`Sketch`: a random linear map from gradients to short vectors."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from diffparams._clients import hashing, weighting
from diffparams._clients.results import ClientGrads
from diffparams._model.batches import checks
from diffparams._model.model import named_tensors
from diffparams._utils.numerics import as_real


@dataclasses.dataclass(frozen=True)
class Sketch:
    """A random linear map from a gradient to `size` numbers, whose inner products are unbiased.

    Each entry is added to one place, with a random sign. The map depends on the size, the seed and
    the parameters' names and shapes alone, so stored sketches stay comparable. The inner product
    of two sketches errs by about `|a| |b| / sqrt(size)`.

    Args:
        size: How many numbers a sketch has.
        seed: Chooses the map. No generator of torch's is used.

    Example:
        >>> sketch = dp.Sketch(256)
        >>> net, x = nn.Linear(100, 10), torch.randn(5, 3, 100)
        >>> def loss(net, x):
        ...     return net(x).square().mean()
        >>> found = dp.client_stats(loss, net, x, sketch=sketch).sketch
        >>> found.shape, torch.allclose(found, sketch(dp.client_grads(loss, net, x)), atol=1e-5)
        (torch.Size([5, 256]), True)
    """

    size: int
    seed: int = dataclasses.field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        for name, value, least in (("size", self.size, 1), ("seed", self.seed, 0)):
            if value is None:
                raise TypeError(f"{name} must be an int, not None.")
            checks.check_count(value, name, least=least)
        if self.size > _LARGEST:
            raise ValueError(f"size must be at most {_LARGEST:,}, not {self.size:,}.")

    def __call__(self, grads: Mapping[str, Tensor] | ClientGrads, *, axes: int = 0) -> Tensor:
        """Return the sketches, of shape `[..., size]`, in at least single precision.

        Args:
            grads: One gradient, keyed like `model.params`; or the result of `client_grads`.
            axes: How many leading axes of a dict's tensors count clients or queries. A dict does
                not show this by itself.
        """
        checks.check_count(axes, "axes", least=0)
        if isinstance(grads, ClientGrads):
            grads, axes = grads.grads, max(axes, 1)
        if not named_tensors(grads, "grads"):
            raise ValueError("grads is empty.")
        lead, parts = next(iter(grads.values())).shape[:axes], []
        for name, grad in grads.items():
            if grad.ndim < axes or grad.shape[:axes] != lead:
                raise ValueError(
                    f"grads[{name!r}] has shape {tuple(grad.shape)}, but with axes={axes} all "
                    "tensors must start with the same sizes."
                )
            grad = weighting.at_least_single(as_real(grad.to_dense() if grad.is_sparse else grad))
            own = hashes_for(self, name, grad.shape[axes:], grad.device)
            parts.append(own.of_whole(grad.reshape(lead.numel(), *grad.shape[axes:])))
        return sum(parts[1:], parts[0]).view(*lead, self.size)


_LARGEST = 2**28


def hashes_for(
    sketch: Sketch, name: str, shape: torch.Size, device: torch.device
) -> hashing.Hashes:
    """For a real parameter; a complex one counts as real, with a last axis of two."""
    return hashing.hashes(int(sketch.size), int(sketch.seed), name, shape, device)
