"""Mirrors of bundles on the device, and the waits that order them with the program's streams.

While a mirror is engaged, its bundle's storages point at it, so every view of those weights is on the device.
When it is released, a kernel writes home whatever has changed, and the storages point home again.
"""

import os
from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .homes import Bundle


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
        self.stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else HostStream()

    def current(self) -> Any:
        return torch.cuda.current_stream(self.device) if self.device.type == "cuda" else self.stream

    def handle(self, stream: Any) -> tuple[int, int] | None:
        return (self.device.index, stream.cuda_stream) if self.device.type == "cuda" else None

    def is_capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def upload(self, memory: torch.Tensor, host: torch.Tensor) -> None:
        if self.device.type != "cuda":
            memory.copy_(host)
            return
        earlier = self.current(), torch.cuda.current_stream()
        try:
            torch.cuda.set_stream(self.stream)
            memory.copy_(host, non_blocking=True)
        finally:
            for stream in earlier:
                torch.cuda.set_stream(stream)


class Mirror:
    """Each method can be called again if Ctrl-C has cut it short."""

    def __init__(self, bundle: Bundle, link: Link) -> None:
        size, self.bundle, self.link = bundle.size, bundle, link
        # PyTorch gives the memory to later work on the first of these, without waiting for any other.
        self.streams = [link.current()]
        self.ready: Any = None
        self.is_uploaded = False
        memo_bytes = _native.Mirror.memo_bytes(size, link.device.type == "cuda")
        self.memory, self.memo = (
            torch.empty(n, dtype=torch.uint8, device=link.device) for n in (size, memo_bytes)
        )
        addresses = bundle.host.data_ptr(), self.memory.data_ptr(), self.memo.data_ptr()
        self.switch = _native.Mirror(*addresses, size, bundle.slots)

    def upload(self) -> None:
        # Queued work may still use this memory, or write the weights at home.
        self.link.stream.wait_event(self.streams[0].record_event())
        self.link.upload(self.memory, self.bundle.host)
        self.ready, self.is_uploaded = self.link.stream.record_event(), True

    def engage(self, is_safe: Callable[[], bool]) -> bool:
        stream = self.link.current()
        if stream not in self.streams:
            self.streams.append(stream)
        stream.wait_event(self.ready)
        if not self.switch.engage(self.link.handle(stream), is_safe):
            return False
        # Another stream that joins in must not write before the digests are taken.
        self.ready = stream.record_event()
        return True

    def release(self, is_safe: Callable[[], bool]) -> bool:
        stream = self.link.current()
        others = [other for other in self.streams if other != stream]
        for other in others:
            stream.wait_event(other.record_event())
        if not self.switch.release(self.link.handle(stream), is_safe):
            return False
        self.ready = stream.record_event()
        for other in others:
            other.wait_event(self.ready)
        return True

    def close(self) -> None:
        """Afterwards a mirror that is not engaged may be dropped, even if its upload still runs."""
        for stream in (self.streams[0], self.link.current()):
            stream.wait_event(self.ready if self.is_uploaded else self.link.stream.record_event())
