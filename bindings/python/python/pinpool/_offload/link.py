"""Mirrors of bundles on the device, and the waits that order them with the program's streams.

While a mirror is engaged, its bundle's storages point at it, so every view of those weights is on the device.
When it is released, a kernel writes home whatever has changed, and the storages point home again.
"""

import os
from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._pytorch.private.current_stream import Unheard
from . import stores
from .errand import Errand
from .homes import Bundle
from .stores import Part
from .streams import Streams


class HostStream:
    """The host does its work at once, so it has nothing to wait for."""

    def record_event(self) -> None:
        pass

    def wait_event(self, event: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Link:
    """The stream on which uploads run, beside the program's own."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.process = device, os.getpid()
        self.stream: Any = Unheard(device) if device.type == "cuda" else HostStream()
        self.streams = Streams(device)
        self.staging: Errand | None = None

    def current(self) -> Any:
        return torch.cuda.current_stream(self.device) if self.device.type == "cuda" else self.stream

    def handle(self, stream: Any) -> tuple[int, int] | None:
        return (self.device.index, stream.cuda_stream) if self.device.type == "cuda" else None

    def is_capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def is_idle(self) -> bool:
        return self.device.type != "cuda" or bool(self.stream.query())

    def upload(self, memory: torch.Tensor, host: torch.Tensor) -> None:
        """Packed bytes are shorter than the memory, and go to its end."""
        memory = memory[-len(host) :]
        if self.device.type != "cuda":
            memory.copy_(host)
            return
        with self.stream:
            memory.copy_(host, non_blocking=True)

    def stage(self, parts: list[tuple[Part, torch.Tensor]], is_cached: bool, after: Any) -> Errand:
        """Uploads bytes that are not pinned, on other threads, after the event and the earlier stagings."""

        def upload() -> None:
            if earlier:
                earlier.wait()
            if stream := self.handle(self.stream):
                self.stream.wait_event(after)
            stores.read_parts(parts, stream, is_cached)

        earlier, staging = self.staging, Errand(upload)
        staging.start()
        self.staging = staging
        return staging


class Mirror:
    """Each method can be called again if Ctrl-C has cut it short."""

    def __init__(self, bundle: Bundle, link: Link) -> None:
        size, self.bundle, self.link = bundle.size, bundle, link
        # PyTorch gives the memory to later work on the first of these, without waiting for any other.
        self.streams = [link.current()]
        self.ready: Any = None
        self.is_uploaded = False
        # What it needs if its bundle is stowed.
        self.packed, self.table = bundle.store.packed, torch.empty(0)
        self.staging: Errand | None = None
        # How many tensors may have its storages when it is released, if the bundle is to stay stowed.
        self.most_users: float = 0
        memo_bytes = _native.Mirror.memo_bytes(size, link.device.type == "cuda")
        self.memory, self.memo = (
            torch.empty(n, dtype=torch.uint8, device=link.device) for n in (size, memo_bytes)
        )
        addresses = bundle.store.address, self.memory.data_ptr(), self.memo.data_ptr()
        self.switch = _native.Mirror(*addresses, size, bundle.slots)

    def upload(self) -> None:
        # Queued work may still use this memory, or write the weights at home.
        store, free = self.bundle.store, self.streams[0].record_event
        with self.link.streams.lock:
            for other in self.link.streams.gather(self.streams[0]):
                self.streams[0].wait_stream(other)
        if store.plain is not None:
            self.send(self.memory, store.plain, free())
        elif self.packed:
            table, rest = store.packed_parts
            self.table = torch.empty_like(table, device=self.link.device)
            self.send(self.table, table, event := free())
            self.send(self.memory, rest, event)
        else:
            self.staging = self.link.stage(store.pair_with(self.memory), store.is_cached, free())
        self.ready, self.is_uploaded = self.link.stream.record_event(), True

    def send(self, memory: torch.Tensor, host: torch.Tensor, after: Any) -> None:
        self.link.stream.wait_event(after)
        self.link.upload(memory, host)

    def prepare(self) -> Any:
        """Has the current stream, which it returns, wait for the plain bytes."""
        stream = self.link.current()
        if stream not in self.streams:
            self.streams.append(stream)
        if self.staging:
            self.staging.finish()
        stream.wait_event(self.ready)
        if self.packed:
            self.switch.unpack(self.link.handle(stream), self.packed, self.table.data_ptr())
            self.ready = stream.record_event()
        return stream

    def engage(self, is_safe: Callable[[], bool]) -> bool:
        self.prepare()
        if not self.switch.is_engaged and not self.bundle.is_plain:
            self.most_users = self.bundle.unknown_users()
        if not self.in_order(self.switch.engage, is_safe):
            return False
        if not self.bundle.is_plain:
            self.bundle.open()
        return True

    def release(self, is_safe: Callable[[], bool]) -> bool:
        return self.in_order(self.switch.release, is_safe)

    def examine(self, is_safe: Callable[[], bool]) -> bool:
        """Starts to find out whether anything has written to it, which `is_written` then tells."""
        memo = torch.empty_like(self.memo)
        if not self.in_order(self.switch.take_memo, is_safe, memo.data_ptr()):
            return False
        self.answer = memo.ne(self.memo).any().to("cpu", non_blocking=True)
        self.ready = self.link.current().record_event()
        return True

    def is_written(self) -> bool:
        if self.link.device.type == "cuda":
            self.ready.synchronize()
        return bool(self.answer)

    def in_order(self, step: Callable[..., bool], *arguments: object) -> bool:
        """On all of the program's streams, the step follows the earlier work and precedes the later."""
        stream, streams = self.link.current(), self.link.streams
        with streams.lock:
            others = {it.cuda_stream for it in (*streams.gather(stream), *self.streams) if it != stream}
            if not step(self.link.handle(stream), list(others), *arguments):
                return False
            self.ready = streams.latest = stream.record_event()
        return True

    def close(self) -> None:
        """Afterwards a mirror that is not engaged may be dropped, even if its upload still runs."""
        if self.staging:
            self.staging.stop()
        for stream in (self.streams[0], self.link.current()):
            stream.wait_event(self.ready if self.is_uploaded else self.link.stream.record_event())
