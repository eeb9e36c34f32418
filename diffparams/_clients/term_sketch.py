"""Sketch each client's gradient of one parameter, from its factors where that is cheaper."""

from __future__ import annotations

import torch
from torch import Tensor

from diffparams._clients.hashing import Hashes
from diffparams._ops import terms
from diffparams._ops.terms import Compact, Dense, LowRank, Rows, Tied
from diffparams._utils import call_context
from diffparams._utils.numerics import as_real

_FFT_COST = 3
"""To transform one number costs about as much as to sketch so many entries of a gradient."""
_TEMPORARIES = 8
"""Sketching a formed gradient takes temporaries of about so many times the sketch's size."""


def sketch(term: Compact, hashes: Hashes) -> Tensor:
    """Return the sketch of each client's gradient, of shape `[clients, hashes.size]`."""
    match term:
        case Dense():
            return hashes.of_whole(as_real(term.grad))
        case Rows():
            return hashes.of_rows(term.rows, term.ids)
        case Tied():
            return sketch(term.linear, hashes) + sketch(term.lookup, hashes)
        case LowRank():
            return _sketch_low_rank(term, hashes)


def _sketch_low_rank(term: LowRank, hashes: Hashes) -> Tensor:
    _, height, rank = term.left.shape
    width = term.right.shape[2]
    # Inductor takes no complex numbers.
    if _FFT_COST * rank * hashes.size <= height * width and not call_context.is_tracing():
        blocks = terms.in_blocks(term, rank * hashes.size)
        return torch.cat([_by_convolution(block, hashes) for _, block in blocks])

    signed = LowRank(
        left=term.left * hashes.rows.signs[:, None],
        right=term.right * hashes.columns.signs,
    )
    blocks = terms.in_blocks(signed, _TEMPORARIES * hashes.size)
    return torch.cat([_by_forming_rows(block, hashes) for _, block in blocks])


def _by_convolution(term: LowRank, hashes: Hashes) -> Tensor:
    """Use that the sketch of an outer product is the circular convolution of its two sides'."""
    left = torch.fft.rfft(hashes.rows.hashed(term.left.mT, hashes.size))
    right = torch.fft.rfft(hashes.columns.hashed(term.right, hashes.size))
    return torch.fft.irfft((left * right).sum(1), hashes.size)


def _by_forming_rows(signed: LowRank, hashes: Hashes) -> Tensor:
    """Form a few rows of the gradients at a time, from factors that have their signs already."""
    count = terms.client_count(signed)
    total = signed.right.new_zeros(count, hashes.size)
    for band in hashes.bands(count):
        rows = LowRank(left=signed.left[:, band], right=signed.right).dense()
        total = total + hashes.of_rows(rows, band, signed=True)
    return total
