"""Datasets and collate functions for the loader's tests. Spawned workers import them from here."""

import collections
import dataclasses
import os
import random
import signal

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, default_collate, get_worker_info

Box = collections.namedtuple("Box", "corners label")


class Tagged(torch.Tensor):
    pass


class Mixed(Dataset):
    """Samples of every kind, drawn from each of the generators that PyTorch seeds in a worker."""

    def __len__(self):
        return 23

    def __getitem__(self, index):
        return {
            "image": torch.rand(3, 5, 7).permute(2, 0, 1),
            "halves": [torch.full((3,), index, dtype=torch.bfloat16), torch.rand(2).to(torch.complex64)],
            "box": Box(np.random.rand(4).astype("float32"), index),
            "flags": (torch.tensor(index % 2 == 0), random.random(), np.int16(index)),
            "nothing": torch.empty(0, 4),
            "tagged": torch.rand(2).as_subclass(Tagged),
            "name": f"échantillon {index}",
        }


class Rows(Dataset):
    """Row `i` is all `i`. At `fault`, it raises, dies, or interrupts every process as Ctrl-C does."""

    def __init__(self, count, width, fault=None, how=None):
        self.count, self.width, self.fault, self.how = count, width, fault, how

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index == self.fault:
            if self.how == "raise":
                raise KeyError(f"no row {index}")
            if self.how == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            os.killpg(0, signal.SIGINT)
        return torch.full((self.width,), index, dtype=torch.int32)


class Stream(IterableDataset):
    """Workers have unequal shares, so some end long before others."""

    def __iter__(self):
        worker = get_worker_info().id if get_worker_info() else 0
        return (torch.rand(1 + index % 5) for index in range(3 + 20 * worker))


@dataclasses.dataclass
class Padded:
    tensors: dict
    notes: tuple


def in_a_dataclass(samples):
    return Padded({"x": default_collate(samples)}, ())


class PinsNothing(list):
    def pin_memory(self):
        return self


def pad(samples):
    tokens = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)
    tagged = tokens.clone().as_subclass(Tagged)
    tagged.note = "kept"
    tensors = {
        "tokens": tokens,
        "again": tokens,
        "gaps": tokens[:, ::2],
        "repeated": tokens[:1].expand(3, -1).clone(),
        "last": torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "part": default_collate([tokens, tokens + 1])[1, :, 1:],
        "learned": torch.rand(2).requires_grad_(),
        "tagged": tagged,
    }
    return Padded(tensors, (None, b"bytes", np.arange(3), range(2)))


class AddThePrevious:
    """Keeps each batch for the next, as mixing augmentations do."""

    previous = 0

    def __call__(self, samples):
        batch = default_collate(samples)
        mixed, self.previous = batch + self.previous, batch
        return batch, mixed


class Reader:
    """A forked child that looks at something now, and again when it is asked to."""

    def __init__(self, look):
        (wait, self.ask), before = os.pipe(), look()
        if (pid := os.fork()) == 0:
            try:
                # As a daemon would. It reads the memory all the same.
                os.closerange(3, wait), os.closerange(wait + 1, 1 << 16)
                os.read(wait, 1)
                os._exit(int(look() != before))
            finally:
                os._exit(2)
        self.pid = pid
        os.close(wait)

    def sees_the_same(self):
        os.write(self.ask, b"?")
        os.close(self.ask)
        return os.waitpid(self.pid, 0)[1] == 0


def pretend_to_have_a_gpu():
    """Has PyTorch's loader run its pinning thread, which leaves each tensor as it is."""
    import pinpool.torch

    pinpool._pytorch.devices.gpu_in_use = lambda: 0
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.set_device_index = lambda _: None
    torch.Tensor.pin_memory = lambda tensor: tensor
