"""The exchange in which the ranks tell each other, before any tensor travels, that all is well."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from typing import Self

from diffparams._map.distributed import replicas
from diffparams._map.distributed.collectives import Json, Ranks
from diffparams._map.distributed.replicas import Facts

_LONGEST_ERROR = 2000


class Meeting:
    """A context around what a rank computes by itself, which ends with a call of `meet`.

    If the block raises first, the other ranks hear of that in their `meet`, and raise too. So all
    ranks make the same collectives whatever happens, and the group stays usable.

    Args:
        ranks: The group.
        name: What the ranks are doing. By default it is the name of the verb.

    Attributes:
        facts: What must be the same on every rank.
    """

    def __init__(self, ranks: Ranks, name: str | None = None) -> None:
        self.ranks = ranks
        self.facts: Facts = {}
        self._name = name or ranks.verb
        self._others_are_waiting = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # An interrupted process is leaving, and must not wait for the others.
        if isinstance(error, Exception) and self._others_are_waiting:
            self._announce(error)

    def meet(self, note: Json = None, *, again: bool = False) -> list[Json]:
        """Return every rank's `note`, or raise on every rank.

        Args:
            note: What this rank tells the others.
            again: Whether another call of `meet` follows in this context.
        """
        self._others_are_waiting = False
        message = {"in": self._name, "facts": digest(self.facts), "note": note}
        messages = self.ranks.exchange(message)
        self._check_none_failed(messages)
        self._check_in_step(messages)
        self._check_same_facts(messages)
        self._others_are_waiting = again
        return [message["note"] for message in messages]

    def _announce(self, error: Exception) -> None:
        notes = getattr(error, "__notes__", ())
        cause = " ".join([f"{type(error).__name__}: {error}", *notes])
        error.add_note(f"This happened on rank {self.ranks.names[self.ranks.index]}.")
        try:
            self.ranks.exchange({"in": self._name, "error": cause[:_LONGEST_ERROR]})
        except RuntimeError as lost:
            error.add_note(f"The other ranks could not be told: {lost}")

    def _check_none_failed(self, messages: list[Json]) -> None:
        failed = [index for index, message in enumerate(messages) if "error" in message]
        if not failed:
            return
        who = f"rank {self.ranks.names[failed[0]]}"
        if len(failed) > 1:
            who += f" and {len(failed) - 1} more"
        message = messages[failed[0]]
        raise RuntimeError(f"{who} failed in {message['in']}: {message['error']}")

    def _check_in_step(self, messages: list[Json]) -> None:
        expected = messages[0]["in"]
        for rank, message in zip(self.ranks.names, messages, strict=True):
            if message["in"] != expected:
                raise RuntimeError(
                    f"The ranks are out of step: rank {self.ranks.names[0]} is in {expected}, but "
                    f"rank {rank} is in {message['in']}. Every rank of the group must make the "
                    "same calls and backward passes, in the same order."
                )

    def _check_same_facts(self, messages: list[Json]) -> None:
        if len({message["facts"] for message in messages}) == 1:
            return
        all_facts = self.ranks.exchange(self.facts)
        difference = replicas.first_difference(all_facts, self.ranks.names)
        raise ValueError(
            f"The ranks disagree in {self._name}: {difference}. Only their own clients may differ: "
            "give every rank the same options, and the same weights by a seed or a broadcast."
        )


def digest(value: Json) -> str:
    """Return a short text that ranks can compare in place of `value`."""
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=16).hexdigest()


def pack_flags(flags: Iterable[bool]) -> str:
    """Return `flags` as the bits of a hexadecimal number, which is short in a message."""
    bits = sum(1 << index for index, flag in enumerate(flags) if flag)
    return f"{bits:x}"


def set_on_any_rank(packed: Iterable[str], count: int) -> list[bool]:
    """Return, for each of `count` flags, whether it is set in any result of `pack_flags`."""
    union = 0
    for bits in packed:
        union |= int(bits, 16)
    return [union & (1 << index) != 0 for index in range(count)]
