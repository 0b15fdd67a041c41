"""How the ranks collect their positions through the store. Any rank can ask, so none is needed in particular."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import torch.distributed as dist

from gradpatch.comm.stalls.position import Position

_INQUIRY, _REPORTED = "inquiry", "reported"


@dataclass(frozen=True)
class Inquiry:
    """The latest request for all positions. The rank that opened it adds the report, which closes it."""

    number: int = 0
    asker: int = -1
    report: str | None = ""

    @property
    def is_open(self) -> bool:
        return self.report is None


class Inquiries:
    """One rank's access to a group's inquiries. Each reuses the keys of the last, so the store does not grow."""

    def __init__(self, store: dist.Store, rank: int) -> None:
        self._store, self._rank = store, rank

    def latest(self) -> Inquiry:
        return Inquiry(**json.loads(text)) if (text := self._read(_INQUIRY)) else Inquiry()

    def open_after(self, latest: Inquiry) -> Inquiry:
        """Try to open the next one. Of several ranks that do, one succeeds, and all get its inquiry."""
        return self._swap(latest, Inquiry(latest.number + 1, self._rank, None))

    def close(self, inquiry: Inquiry, report: str) -> Inquiry:
        return self._swap(inquiry, replace(inquiry, report=report))

    def answer(self, inquiry: Inquiry, position: Position) -> None:
        self._store.set(f"position/{self._rank}", json.dumps([inquiry.number, asdict(position)]))

    def answers(self, inquiry: Inquiry, ranks: Sequence[int]) -> dict[int, Position]:
        """The positions that these ranks have given by now."""
        given = {rank: json.loads(text) for rank in ranks if (text := self._read(f"position/{rank}"))}
        return {rank: Position(**fields) for rank, (number, fields) in given.items() if number == inquiry.number}

    def is_first_report(self, signature: str) -> bool:
        """Whether no rank has reported this stall. Only the rank that has asked may call it."""
        earlier = self._read(_REPORTED)
        self._store.set(_REPORTED, signature)
        return earlier != signature

    def _swap(self, expected: Inquiry, desired: Inquiry) -> Inquiry:
        old = json.dumps(asdict(expected)) if expected.number else ""
        return Inquiry(**json.loads(self._store.compare_set(_INQUIRY, old, json.dumps(asdict(desired)))))

    def _read(self, key: str) -> str:
        return self._store.get(key).decode() if self._store.check([key]) else ""  # `get` alone would wait for it.
