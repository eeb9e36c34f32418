"""Before any tensor travels, the ranks tell each other that they are well and agree."""

from __future__ import annotations

import hashlib
import json
from typing import Any, Self

from diffparams._map.distributed import replicas
from diffparams._map.distributed.collectives import Ranks
from diffparams._map.distributed.replicas import Facts

_LONGEST_ERROR = 2000


class Meeting:
    """Encloses a rank's own work, which ends with `meet`.

    If the work raises, that is what the other ranks hear in their `meet`, and they raise too. So
    all ranks make the same collectives whatever happens, and the group stays usable.

    Attributes:
        facts: What must be the same on every rank.
    """

    def __init__(self, ranks: Ranks, what: str | None = None) -> None:
        self.ranks, self._what = ranks, what or ranks.verb
        self.facts: Facts = {}
        self._awaited = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # An interrupted process is leaving, and must not wait for the others.
        if isinstance(error, Exception) and self._awaited:
            cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
            error.add_note(f"This happened on rank {self.ranks.names[self.ranks.index]}.")
            try:
                self.ranks.exchange({"in": self._what, "error": cause[:_LONGEST_ERROR]})
            except RuntimeError as lost:
                error.add_note(f"The other ranks could not be told: {lost}")

    def meet(self, note: Any = None, *, again: bool = False) -> list[Any]:
        """Every rank's `note`, or an error on every rank. With `again`, more work follows."""
        digest = hashlib.blake2b(json.dumps(self.facts).encode(), digest_size=16).hexdigest()
        self._awaited = False
        reports = self.ranks.exchange({"in": self._what, "facts": digest, "note": note})
        named = list(zip(self.ranks.names, reports, strict=True))
        if failed := [(rank, report) for rank, report in named if "error" in report]:
            rank, report = failed[0]
            more = f" and {len(failed) - 1} more" * (len(failed) > 1)
            raise RuntimeError(f"rank {rank}{more} failed in {report['in']}: {report['error']}")
        for rank, report in named:
            if report["in"] != reports[0]["in"]:
                raise RuntimeError(
                    f"The ranks are out of step: rank {named[0][0]} is in {reports[0]['in']}, but "
                    f"rank {rank} is in {report['in']}. Every rank of the group must make the "
                    "same calls and backward passes, in the same order."
                )
        if any(report["facts"] != digest for report in reports):
            how = replicas.difference(self.ranks.exchange(self.facts), self.ranks.names)
            raise ValueError(
                f"The ranks disagree in {self._what}: {how}. Only their own clients may differ: "
                "give every rank the same options, and the same weights by a seed or a broadcast."
            )
        self._awaited = again
        return [report["note"] for report in reports]
