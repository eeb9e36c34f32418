"""`Shown`: the methods by which Python, IPython and treescope show a Model or a record."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from diffparams._utils import pytrees, wording
from diffparams._utils.cells import measures
from diffparams._utils.cells.as_html import as_html
from diffparams._utils.cells.as_text import as_text
from diffparams._utils.cells.cell import describe
from diffparams._utils.cells.leaves import attributes, leaves


class Shown:
    """A value whose `repr` is one line, and which prints, or shows in a notebook, as a `Cell`."""

    __slots__ = ()

    def __repr__(self) -> str:
        briefs = [f"{name}={_brief(value)}" for name, value in attributes(self).items()]
        return f"{type(self).__name__}({', '.join(briefs)})"

    def __str__(self) -> str:
        return as_text(describe(self))

    def _repr_html_(self) -> str:
        return as_html(describe(self))

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        # Only treescope calls this, so it is installed.
        from treescope import repr_lib

        held = pytrees.map_nodes(_as_leaf, attributes(self), Tensor)
        return repr_lib.render_object_constructor(
            type(self), held, path=path, subtree_renderer=subtree_renderer
        )


def _as_leaf(tensor: Tensor) -> Tensor:
    """Return a tensor whose `.grad` treescope can read without a warning from torch."""
    return tensor if tensor.is_leaf else tensor.detach().requires_grad_()


def _brief(value: object) -> str:
    """Describe one field in a few words."""
    if isinstance(value, Shown):
        return repr(value)
    if measures.is_tensor(value):
        dtype, *_ = measures.traits_of(value)
        if not value.is_cpu:
            dtype += f" on {value.device}"
        scalar = measures.values_of(value) if value.ndim == 0 else ""
        return scalar or dtype + measures.shape_of(value)
    held = [leaf.value for leaf in leaves(value, stacked=False)]
    count = sum(measures.is_tensor(item) or isinstance(item, Shown) for item in held)
    if count:
        return f"<{wording.counted(count, 'tensor')}>"
    if isinstance(value, dict) and len(value) > 1:
        return f"<{len(value)} entries>"
    return measures.values_of(value)
