"""Two network namespaces and a delayed link between them. They have no name, and vanish with this process."""

import contextlib
import ctypes
import fcntl
import os
import select
import socket
import statistics
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

INTERFACE = "link0"
_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
_MTU = 9000


class Host:
    """A namespace belongs to a thread, so whatever this one's thread opens or starts is inside it."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._thread = ThreadPoolExecutor(max_workers=1)
        self.inside(_leave_network)
        self.run("ip link set lo up")

    def inside(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._thread.submit(function, *args, **kwargs).result()

    def run(self, command: str) -> None:
        self.inside(subprocess.run, command.split(), check=True, capture_output=True, text=True, timeout=10)

    def unplug(self) -> None:
        """Without its address it drops every packet, and the other host's interface stays up."""
        self.run(f"ip address flush dev {INTERFACE}")

    def plug_in(self) -> None:
        self.run(f"ip address replace {self.address}/30 dev {INTERFACE}")
        self.run(f"ip link set {INTERFACE} mtu {_MTU} up")

    def close(self) -> None:
        self._thread.shutdown()


@contextlib.contextmanager
def linked_hosts(delay_ms: float) -> Iterator[tuple[list[Host], str]]:
    """The hosts, and what delays their link each way. Neither has a route to anywhere else."""
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(contextlib.closing(Host(f"10.77.0.{number}"))) for number in (1, 2)]
        if _has_netem(hosts[0]):
            _join_with_netem(hosts, delay_ms)
            method = "tc netem"
        else:
            stack.enter_context(_joined_by_relay(hosts, delay_ms))
            method = "a relay between two tun devices (no netem here)"
        for host in hosts:
            host.plug_in()
        yield hosts, method


def round_trip_ms(hosts: list[Host]) -> float:
    with contextlib.ExitStack() as stack:
        ends = [stack.enter_context(host.inside(socket.socket, type=socket.SOCK_DGRAM)) for host in hosts]
        for host, end in zip(hosts, ends):
            end.bind((host.address, 0))
            end.settimeout(5)
        times = []
        for _ in range(20):
            start = time.perf_counter()
            for sender, receiver in (ends, ends[::-1]):
                sender.sendto(b"ping", receiver.getsockname())
                receiver.recv(4)
            times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def _leave_network() -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot make a network namespace, which takes CAP_SYS_ADMIN")


def _has_netem(host: Host) -> bool:
    try:
        host.run("tc qdisc add dev lo root netem delay 1ms")
    except subprocess.CalledProcessError:
        return False
    host.run("tc qdisc delete dev lo root")
    return True


def _join_with_netem(hosts: list[Host], delay_ms: float) -> None:
    far_side = hosts[1].inside(threading.get_native_id)
    hosts[0].run(f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {far_side}")
    for host in hosts:
        host.run(f"tc qdisc add dev {INTERFACE} root netem delay {delay_ms}ms")


@contextlib.contextmanager
def _joined_by_relay(hosts: list[Host], delay_ms: float) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        devices = []
        for host in hosts:
            devices.append(host.inside(os.open, "/dev/net/tun", os.O_RDWR))
            stack.callback(os.close, devices[-1])
            request = struct.pack("16sH22x", INTERFACE.encode(), _IFF_TUN | _IFF_NO_PI)
            host.inside(fcntl.ioctl, devices[-1], _TUNSETIFF, request)
        stop = threading.Event()
        relay = threading.Thread(target=_relay, args=(devices, delay_ms / 1000, stop))
        relay.start()
        stack.callback(relay.join)
        stack.callback(stop.set)
        yield


def _relay(devices: list[int], delay: float, stop: threading.Event) -> None:
    opposite = dict(zip(devices, devices[::-1]))
    in_flight: deque[tuple[float, int, bytes]] = deque()
    while not stop.is_set():
        pause = max(0.0, in_flight[0][0] - time.monotonic()) if in_flight else 0.1
        for device in select.select(devices, [], [], pause)[0]:
            in_flight.append((time.monotonic() + delay, opposite[device], os.read(device, _MTU)))
        while in_flight and in_flight[0][0] <= time.monotonic():
            _, device, packet = in_flight.popleft()
            with contextlib.suppress(OSError):  # An interface that is down loses the packet, as a real one would.
                os.write(device, packet)
