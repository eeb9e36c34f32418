"""Remains until its last caller has moved."""

from typing import Any

from diffparams._model.inspection.saved_state import SavedState


def generators_in(values: Any, module_specs: Any) -> Any:
    return SavedState([*values, *module_specs]).generators
