"""Write some clients' gradients into their rows of a result that holds all clients."""

from __future__ import annotations

from torch import Tensor

from diffparams._model.batches.rows import Positions, as_index, as_slice
from diffparams._ops import terms
from diffparams._ops.terms import Terms

_ENTRIES_WORTH_A_CALL = 2**12
"""From so many numbers, a CPU writes each scattered client's gradient straight to its row."""
_SCATTERED_BYTES = 2**28
"""An accelerator forms so many bytes of scattered clients' gradients at once, and copies them."""


def write_rows(addends: Terms, out: Tensor, positions: Positions) -> None:
    """Overwrite the rows `positions` of `out` with the sum of `addends`.

    A factored term makes no large temporary.
    """
    consecutive = as_slice(positions)
    if consecutive is not None:
        terms.write_to(addends, out[consecutive])
        return
    if out.shape[1:].numel() < _ENTRIES_WORTH_A_CALL:
        _form_and_scatter(addends, out, positions)
        return

    step = 1
    if not out.is_cpu:
        # A launch costs an accelerator more than a copy does, so it takes many clients at a time.
        step = max(1, _SCATTERED_BYTES // out[0].nbytes)
    for start in range(0, len(positions), step):
        block = positions[start : start + step]
        block_addends = [terms.select(term, start, start + len(block)) for term in addends]
        if len(block) == 1:
            write_rows(block_addends, out, block)
        else:
            _form_and_scatter(block_addends, out, block)


def _form_and_scatter(addends: Terms, out: Tensor, positions: Positions) -> None:
    out[as_index(positions, out.device)] = terms.dense(addends, out[0], len(positions))
