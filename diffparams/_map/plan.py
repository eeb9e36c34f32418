"""`Plan`: what `explain` tells the user of how a call runs."""

from __future__ import annotations

import textwrap

from diffparams._utils.pytrees import record

_LABEL_WIDTH = 12


@record
class Plan:
    """The result of `explain`. It prints as a short table.

    Attributes:
        vectorised: Whether clients run together under `vmap`, and not in a loop.
        factored: Whether gradients, or the changes that steps make, stay products of thin factors.
        compiled: Whether the work runs as compiled code.
        chunk_size: How many clients run at a time, with any copies that fill a compiled chunk. It
            is 1 in a loop.
        reasons: Sentences that say why, and which of the options will have no effect.
    """

    vectorised: bool
    factored: bool
    compiled: bool
    chunk_size: int
    reasons: tuple[str, ...]

    def __repr__(self) -> str:
        rows = []
        for name in ("vectorised", "factored", "compiled"):
            rows.append((name, "yes" if getattr(self, name) else "no"))
        rows.append(("chunk size", f"{self.chunk_size:,}"))
        rows += [("why", reason) for reason in self.reasons]
        wrapper = textwrap.TextWrapper(
            width=100, subsequent_indent=" " * _LABEL_WIDTH, break_long_words=False
        )
        return "\n".join(wrapper.fill(label.ljust(_LABEL_WIDTH) + text) for label, text in rows)
