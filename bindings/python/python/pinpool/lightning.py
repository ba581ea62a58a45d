"""Background saves for Lightning: `Trainer(plugins=[pinpool.lightning.CheckpointIO()])`."""

import functools
import math
import os
import sys
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from lightning.fabric.plugins import TorchCheckpointIO

from ._checkpoint import queue
from ._checkpoint.background import save_pickled
from ._pytorch.once import once


class CheckpointIO(TorchCheckpointIO):
    """Lightning's own plugin, except that a save to a local path stops training only for one download.

    Lightning waits for a checkpoint when it next looks for it, and for all of them when `fit` ends.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None or not (local := _local(path)):
            return super().save_checkpoint(checkpoint, path, storage_options)
        _wait_in_fsspec()
        os.makedirs(os.path.dirname(local), exist_ok=True)
        # Lightning replaces a link, such as `last.ckpt`, and leaves the checkpoint that it led to.
        save_pickled(checkpoint, queue.entry(local))

    def remove_checkpoint(self, path: Any) -> None:
        """An old checkpoint goes only once the saves before this call have landed, and stays if one fails."""
        remove, saves = super().remove_checkpoint, queue.current()
        if not (local := _local(path)) or os.path.isdir(local):
            return remove(path)
        earlier = list(saves.unlanded)

        def remove_if_replaced() -> None:
            if not any(job.failure for job in earlier) and os.path.lexists(local):
                os.remove(local)

        saves.add(queue.entry(local), 0, math.inf, lambda: remove_if_replaced)

    def teardown(self) -> None:
        """Only the first rank saves, so the others wait for it here, unless the run has failed."""
        saves, caller = queue.current(), sys._getframe(1).f_locals.get("self")
        saves.off_the_main_thread(saves.finish)
        # Lightning does not tell a plugin of its strategy, which alone knows the ranks that take part.
        if hasattr(caller, "barrier") and not sys.exc_info()[0]:
            caller.barrier()  # type: ignore[union-attr]
        saves.raise_unseen()


def _local(path: Any) -> str | None:
    system, name = fsspec.core.url_to_fs(str(path))
    return name if isinstance(system, LocalFileSystem) else None


@once
def _wait_in_fsspec() -> None:
    """Lightning loads checkpoints, and picks unused names for them, without asking its plugin.

    It does all that through fsspec, so each look at a path there first waits for that path's saves.
    """

    def waiting(look: Any) -> Any:
        @functools.wraps(look)
        def wait_and_look(self: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(path, os.DirEntry):
                queue.wait_for(self._strip_protocol(path))
            return look(self, path, *args, **kwargs)

        return wait_and_look

    for name in ("info", "isfile", "lexists", "ls", "_open"):
        setattr(LocalFileSystem, name, waiting(getattr(LocalFileSystem, name)))
