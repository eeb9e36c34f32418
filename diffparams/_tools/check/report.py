"""What `check` found, for a terminal and for a notebook."""

from __future__ import annotations

import html
import math
import textwrap

from diffparams._utils.pytrees import record

_LISTED = 8


@record
class Report:
    """The result of `check`. Print it, or leave it as the last line of a notebook cell.

    Attributes:
        ok: Whether the derivatives and training steps are right. A fallback is slow, not wrong.
        problems: One message for each reason that `ok` is False.
        first_order_error: The gradient's relative error; NaN if it is not finite.
        second_order_error: That of a Hessian-vector product; NaN if it is not finite, or raises.
        vectorised: Whether the clients run together, not in a loop.
        compilable: Whether `compile=True` can trace the loss.
        fallbacks: One message for each thing that runs the slow way, with its line and cause.
        no_gradient: The trainable parameters that the loss does not reach.
        zero_gradient: Those that it reaches, with a gradient of exactly zero on this batch.
        dropped_state: The attributes that a forward pass sets, and that no call of ours keeps.
    """

    ok: bool
    problems: tuple[str, ...]
    first_order_error: float
    second_order_error: float
    vectorised: bool
    compilable: bool
    fallbacks: tuple[str, ...]
    no_gradient: tuple[str, ...]
    zero_gradient: tuple[str, ...]
    dropped_state: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.ok

    def _rows(self) -> list[tuple[str, str]]:
        """Return the label and the text of each line."""
        rows = [
            ("derivatives", "ok" if self.ok else "WRONG"),
            ("first order", _describe_error(self.first_order_error)),
            ("second order", _describe_error(self.second_order_error)),
        ]
        rows += [("problem", problem) for problem in self.problems]
        rows.append(("vectorised", _yes_or_no(self.vectorised)))
        rows.append(("compilable", _yes_or_no(self.compilable)))
        rows += [("fallback", fallback) for fallback in self.fallbacks]
        listings = {
            "no gradient": self.no_gradient,
            "zero gradient": self.zero_gradient,
            "dropped state": self.dropped_state,
        }
        rows += [(label, _list_names(names)) for label, names in listings.items() if names]
        return rows

    def __repr__(self) -> str:
        wrapper = textwrap.TextWrapper(
            100, subsequent_indent=" " * 15, break_long_words=False, break_on_hyphens=False
        )
        return "\n".join(wrapper.fill(f"{label:15}{text}") for label, text in self._rows())

    def _repr_html_(self) -> str:
        left = 'style="text-align: left"'
        rows = (
            f"<tr><th {left}>{label}</th><td {left}>{html.escape(text)}</td></tr>"
            for label, text in self._rows()
        )
        # The classes keep MathJax from typesetting a name with dollar signs.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'


def _yes_or_no(flag: bool) -> str:
    return "yes" if flag else "no"


def _describe_error(error: float) -> str:
    if math.isfinite(error):
        return f"relative error {error:.0e}"
    return "not measured"


def _list_names(names: tuple[str, ...]) -> str:
    listed = ", ".join(names[:_LISTED])
    if len(names) > _LISTED:
        listed += f" and {len(names) - _LISTED} more"
    return listed
