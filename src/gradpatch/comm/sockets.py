"""Unix sockets between ranks on one host. A message through gloo wakes several threads, and costs many times more."""

import socket
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack

from gradpatch.comm.doubling import partners
from gradpatch.comm.messages import Words

_SURELY_BUFFERED = 1 << 14  # Up to this many bytes, two ranks may both send before either receives.
_RANK_BYTES = 4


class SocketLinks:
    """The `Links` of ranks on one host."""

    def __init__(self, rank: int, sockets: dict[int, socket.socket]) -> None:
        self._rank, self._sockets = rank, sockets

    def send(self, words: Words, rank: int) -> None:
        try:
            self._sockets[rank].sendall(words.data)
        except OSError as error:
            raise RuntimeError(f"{error} (rank {rank}'s socket)") from error

    def receive(self, words: Words, rank: int) -> None:
        rest = words.data.cast("B")
        try:
            while rest:
                if not (received := self._sockets[rank].recv_into(rest)):
                    raise ConnectionResetError("closed")
                rest = rest[received:]
        except OSError as error:
            raise RuntimeError(f"{error} (rank {rank}'s socket)") from error

    def exchange(self, mine: Words, theirs: Words, rank: int) -> None:
        if mine.nbytes <= _SURELY_BUFFERED or self._rank < rank:
            self.send(mine, rank)
            self.receive(theirs, rank)
        else:
            self.receive(theirs, rank)
            self.send(mine, rank)


def connect(
    name: str, rank: int, size: int, timeout: float, on_all_ranks: Callable[[bool], bool]
) -> SocketLinks | None:
    """Link this rank to its partners, or return None on all ranks. `on_all_ranks` is a collective "and"."""
    sockets: dict[int, socket.socket] = {}
    with ExitStack() as opened, ExitStack() as listening:

        def new_socket(owner: ExitStack) -> socket.socket:
            (made := owner.enter_context(socket.socket(socket.AF_UNIX))).settimeout(timeout)
            return made

        def listen() -> None:
            (sockets.setdefault(rank, new_socket(listening))).bind(f"\0{name}/{rank}")
            sockets[rank].listen()

        def call() -> None:
            for partner in (partner for partner in partners(rank, size) if partner < rank):
                sockets[partner] = new_socket(opened)
                sockets[partner].connect(f"\0{name}/{partner}")
                sockets[partner].sendall(rank.to_bytes(_RANK_BYTES, "big"))

        def answer() -> None:
            listener = sockets.pop(rank)
            for _ in (partner for partner in partners(rank, size) if partner > rank):
                (caller := opened.enter_context(listener.accept()[0])).settimeout(timeout)
                sockets[int.from_bytes(caller.recv(_RANK_BYTES), "big")] = caller

        # Only Linux has socket names that need no file.
        if not all(on_all_ranks(sys.platform == "linux" and _succeeds(step)) for step in (listen, call, answer)):
            return None
        weakref.finalize(links := SocketLinks(rank, sockets), opened.pop_all().close)
        return links


def _succeeds(step: Callable[[], None]) -> bool:
    try:
        step()
    except OSError:
        return False
    return True
