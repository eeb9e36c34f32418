"""The former name of `ReplayGuard`, until its last caller has moved."""

from diffparams._model.fingerprint import ReplayGuard
from diffparams._model.trees import Constant, TreeSpec


class Surroundings(ReplayGuard):
    def __init__(self, tree_spec: TreeSpec) -> None:
        super().__init__(leaf.value for leaf in tree_spec.leaves if isinstance(leaf, Constant))

    ran = ReplayGuard.first_run_ended
    have_changed = ReplayGuard.has_changed
