"""Splitting `torch.save` in two: pickling the state now, and writing its storages later.

PyTorch's own code does both halves, so the file is the one that it would write.
"""

import contextlib
import pickle
import types
from typing import Any

import torch
from torch import serialization

from .. import _native
from .._pytorch import private
from .._pytorch.layouts import whole
from . import files


class Pickled:
    """The records of an archive. `parts` has the bytes of the storages, which are still the program's own."""

    def __init__(self, state: Any) -> None:
        private.require("save", "open_archive")
        self.records: list[tuple[str, Any, int]] = []
        self.parts: list[torch.Tensor] = []
        self.storages: dict[str, torch.UntypedStorage] = {}
        with contextlib.ExitStack() as self.stack:
            module = types.SimpleNamespace(Pickler=_noting_storages(self.storages))
            private.save(state, self, module, serialization.DEFAULT_PROTOCOL, False)
        self.storages.clear()

    def write_record(self, name: str, data: Any, size: int) -> None:
        # The first record is the pickle. Skipping any sooner would empty the saves that objects make
        # of themselves.
        if not self.records:
            self.stack.enter_context(serialization.skip_data())
        self.records.append((name, data, size))

    def write_record_metadata(self, name: str, size: int) -> None:
        storage = self.storages[name.removeprefix("data/")]
        self.parts.append(whole(storage if storage.is_cuda else storage.cpu()))
        self.records.append((name, None, size))

    def write(self, copies: list[Any], target: _native.Replacement) -> None:
        """Writes the archive, with an array on the host for each of the parts."""
        file, storages = _Patient(target), (torch.from_numpy(copy).untyped_storage() for copy in copies)
        with private.open_archive(file) as archive:
            for name, data, size in self.records:
                archive.write_record(name, next(storages) if data is None else data, size)
        if file.error:
            raise file.error


def _noting_storages(storages: dict[str, torch.UntypedStorage]) -> type[pickle.Pickler]:
    """A base for PyTorch's pickler, which tells under which key that files each storage."""

    class Noting(pickle.Pickler):
        def __init_subclass__(cls) -> None:
            theirs = cls.persistent_id

            def persistent_id(self: Any, value: Any) -> Any:
                if (identity := theirs(self, value)) is not None:
                    storages[identity[2]] = private.untyped(value)
                return identity

            cls.persistent_id = persistent_id  # type: ignore[method-assign]

    return Noting


class _Patient:
    """A file that keeps its first error for later, since PyTorch's writer would hide it behind its own."""

    def __init__(self, target: _native.Replacement) -> None:
        self.target = target
        self.error: OSError | None = None

    def write(self, data: Any) -> None:
        try:
            if not self.error:
                files.write_bytes(self.target, data)
        except OSError as error:
            self.error = error

    def flush(self) -> None:
        pass
