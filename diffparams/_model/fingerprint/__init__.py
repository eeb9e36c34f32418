"""The one reader of Python state: may compiled code be reused, and may a step be replayed?"""

from diffparams._model.fingerprint.facts import Fingerprint
from diffparams._model.fingerprint.reader import StateReader
from diffparams._model.fingerprint.replay_guard import ReplayGuard

__all__ = ["Fingerprint", "ReplayGuard", "StateReader"]
