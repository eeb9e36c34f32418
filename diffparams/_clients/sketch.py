"""`Sketch`: a random linear map from gradients to short vectors."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from diffparams._clients import hashing
from diffparams._clients.results import ClientGrads
from diffparams._model import named_grads
from diffparams._model.batches import checks
from diffparams._utils.numerics import as_real, widen

_LARGEST_SIZE = 2**28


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
        >>> rows = dp.client_stats(loss, net, x, sketch=sketch).sketch
        >>> rows.shape, torch.allclose(rows, sketch(dp.client_grads(loss, net, x)), atol=1e-5)
        (torch.Size([5, 256]), True)
    """

    size: int
    seed: int = dataclasses.field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        _check_int(self.size, "size", least=1)
        _check_int(self.seed, "seed", least=0)
        if self.size > _LARGEST_SIZE:
            raise ValueError(f"size must be at most {_LARGEST_SIZE:,}, not {self.size:,}.")

    def __call__(self, grads: Mapping[str, Tensor] | ClientGrads, *, axes: int = 0) -> Tensor:
        """Return the sketches, of shape `[..., size]`, in at least single precision.

        Args:
            grads: One gradient, keyed like `model.params`; or the result of `client_grads`.
            axes: How many leading axes of a dict's tensors count clients or queries. A dict does
                not show this by itself.
        """
        checks.check_count(axes, "axes", least=0)
        if isinstance(grads, ClientGrads):
            grads = grads.grads
            axes = max(axes, 1)
        if not named_grads.checked(grads, "grads"):
            raise ValueError("grads is empty.")

        leading = named_grads.shape_of(next(iter(grads.values())))[:axes]
        sketches = []
        for name, given in grads.items():
            grad = named_grads.formed(given)
            if grad.ndim < axes or grad.shape[:axes] != leading:
                raise ValueError(
                    f"grads[{name!r}] has shape {tuple(grad.shape)}, but with axes={axes} all "
                    "tensors must start with the same sizes."
                )
            dense = grad.to_dense() if grad.is_sparse else grad
            values = widen(as_real(dense))
            shape = values.shape[axes:]
            hashes = hashes_for(self, name, shape, values.device)
            sketches.append(hashes.of_whole(values.reshape(leading.numel(), *shape)))
        return sum(sketches[1:], sketches[0]).view(*leading, self.size)


def hashes_for(
    sketch: Sketch, name: str, shape: torch.Size, device: torch.device
) -> hashing.Hashes:
    """Return the map of one parameter. A complex one counts as real, with a last axis of two."""
    return hashing.hashes(int(sketch.size), int(sketch.seed), name, shape, device)


def _check_int(value: int | None, name: str, *, least: int) -> None:
    if value is None:
        raise TypeError(f"{name} must be an int, not None.")
    checks.check_count(value, name, least=least)
