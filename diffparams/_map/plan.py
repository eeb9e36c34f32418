"""How a call runs, and why."""

from __future__ import annotations

import textwrap

from diffparams._utils.pytrees import record


@record
class Plan:
    """The result of `explain`. It prints as a short table.

    Attributes:
        vectorised: Whether clients run together under `vmap`, and not in a loop.
        factored: Whether the gradients of weights stay products of thin factors where they can.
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
        flags = ("vectorised", "factored", "compiled")
        rows = [(name, "yes" if getattr(self, name) else "no") for name in flags]
        rows += [("chunk size", f"{self.chunk_size:,}"), *(("why", text) for text in self.reasons)]
        wrapper = textwrap.TextWrapper(100, subsequent_indent=" " * 12, break_long_words=False)
        return "\n".join(wrapper.fill(f"{label:12}{text}") for label, text in rows)
