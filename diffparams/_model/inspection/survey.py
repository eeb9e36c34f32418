"""The former name of `profile`, until its last caller has moved."""

from typing import Any

from diffparams._model.inspection import Profile, profile

__all__ = ["Profile", "survey"]


def survey(objective: Any, model: Any, batch: Any, shapes: Any) -> Profile:
    return profile(objective.loss, model, objective.args, shapes, batch)
