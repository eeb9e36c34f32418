"""The former name of `StateReader`, until its last caller has moved."""

from typing import Any

from diffparams._model.fingerprint import StateReader


class Reads(StateReader):
    def fingerprint(self, roots: Any) -> Any:
        state: Any = super().fingerprint(roots)
        state.streams = []
        return state

    def positions(self, streams: Any) -> Any:
        return None
