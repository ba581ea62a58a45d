"""PyTorch's `DataLoader` with `pin_memory`, beside pinpool's. See docs/benchmarks.md.

    python loader.py [JOB ...] [--workers N ...] [--loaders NAME ...]

Each measurement runs in a process of its own, forked before CUDA starts.
"""

import argparse
import io
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pinpool.torch
import torch


def prepared(*arguments: Any, **options: Any) -> Any:
    import accelerate

    return accelerate.Accelerator().prepare(torch.utils.data.DataLoader(*arguments, **options))


# Those whose names end in "installed" run after `install()`.
LOADERS: dict[str, Any] = {
    "pytorch": torch.utils.data.DataLoader,
    "pinpool": pinpool.torch.DataLoader,
    "pytorch-installed": torch.utils.data.DataLoader,
    "accelerate": prepared,
    "accelerate-installed": prepared,
}
RECORD, COUNT, BATCH = 3 * 224 * 224, 14336, 256
Make = Callable[..., Any]


class Records(torch.utils.data.Dataset[torch.Tensor]):
    """A cached file of images, read four times an epoch."""

    def __init__(self, path: Path) -> None:
        self.data = np.memmap(path, np.uint8, "c", shape=(COUNT, RECORD))

    def __len__(self) -> int:
        return 4 * COUNT

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.from_numpy(self.data[index % COUNT])


class Jpegs(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    """Smooth random pictures of 500 by 375 pixels, with the usual augmentation."""

    def __init__(self) -> None:
        from PIL import Image
        from torchvision import transforms

        self.files = [io.BytesIO() for _ in range(32)]
        for seed, file in enumerate(self.files):
            pixels = np.random.default_rng(seed).integers(0, 255, (48, 64, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((500, 375)).save(file, "JPEG", quality=90)
        steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        self.transform = transforms.Compose([Image.open, *steps])

    def __len__(self) -> int:
        return 7168

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(io.BytesIO(self.files[index % 32].getvalue())), index % 32


def held(loader: Any) -> int:
    """Bytes of pinned and shared memory: PyTorch's pinned cache, /dev/shm, and our pool."""
    shm = os.statvfs("/dev/shm")
    ours = loader.stats().get("reserved", 0) if hasattr(loader, "stats") else 0
    pinned = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    return int(pinned + (shm.f_blocks - shm.f_bfree) * shm.f_frsize + ours)


@contextmanager
def sampling(loader: Any) -> Iterator[list[int]]:
    before, samples, done = held(loader), [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.05):
            samples.append(held(loader) - before)

    thread = threading.Thread(target=sample)
    thread.start()
    yield samples
    done.set()
    thread.join()


def epoch(loader: Any, step: Callable[[Any], object]) -> tuple[float, float]:
    """Seconds to the first batch, and to the end of the last step."""
    start, first = time.perf_counter(), 0.0
    for batch in loader:
        first = first or time.perf_counter() - start
        step(batch)
    torch.cuda.synchronize()
    return first, time.perf_counter() - start


def upload(batch: torch.Tensor) -> None:
    batch.cuda(non_blocking=True)


def records(make: Make, folder: Path) -> str:
    loader = make(Records(folder / "records"), BATCH)
    with sampling(loader) as samples:
        epochs = [epoch(loader, upload) for _ in range(3)]
    rates = ", ".join(f"{4 * COUNT * RECORD / 1e9 / seconds:.1f}" for _, seconds in epochs)
    return f"{rates} GB/s; first batch {epochs[0][0]:.2f} s; {max(samples) / 2**20:.0f} MiB held"


def flat(make: Make, folder: Path) -> str:
    """What is held after three epochs, and after thirty."""
    loader, figures = make(Records(folder / "records"), BATCH), []
    for epochs in (3, 27):
        for _ in range(epochs):
            epoch(loader, upload)
        figures.append(f"{held(loader) / 2**20:.0f} MiB and {len(os.listdir('/proc/self/fd'))} descriptors")
    return ", then ".join(figures)


def tokens(make: Make, _: Path) -> str:
    loader = make(torch.randint(50_000, (16_000, 512)), 16)
    return f"{len(loader) / min(epoch(loader, upload)[1] for _ in range(3)):.0f} batches/s"


def training(make: Make, _: Path) -> str:
    import torchvision

    torch.backends.cudnn.deterministic = True
    model, loader, losses = torchvision.models.resnet18(num_classes=32).cuda(), make(Jpegs(), 128), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(batch: list[torch.Tensor]) -> None:
        images, labels = (part.cuda(non_blocking=True) for part in batch)
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    seconds = min(epoch(loader, step)[1] for _ in range(3))
    return f"{len(loader.dataset) / seconds:.0f} images/s; the losses sum to {float(sum(losses))!r}"


JOBS = {"records": records, "tokens": tokens, "training": training, "flat": flat}


def measure(job: str, name: str, workers: int, folder: Path) -> None:
    if name.endswith("installed"):
        pinpool.torch.install()
    torch.manual_seed(0)
    torch.zeros(1, device="cuda")

    def make(*arguments: Any) -> Any:
        options = {"shuffle": True, "num_workers": workers, "pin_memory": True, "persistent_workers": True}
        return LOADERS[name](*arguments, **options)

    print(job, name, f"{workers} workers", JOBS[job](make, folder), sep="\t", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", choices=JOBS)
    parser.add_argument("--workers", nargs="+", type=int, default=[4, 8, 14])
    parser.add_argument("--loaders", nargs="+", choices=LOADERS, default=["pytorch", "pinpool"])
    options = parser.parse_args()
    jobs = options.jobs or ["records", "tokens", "training"]
    with tempfile.TemporaryDirectory() as folder:
        if {"records", "flat"} & set(jobs):
            np.random.default_rng(0).integers(0, 255, (COUNT, RECORD), dtype=np.uint8).tofile(
                f"{folder}/records"
            )
        for job in jobs:
            for workers in options.workers:
                for name in options.loaders:
                    arguments = (job, name, workers, Path(folder))
                    child = multiprocessing.get_context("fork").Process(target=measure, args=arguments)
                    child.start()
                    child.join()
                    if child.exitcode:
                        raise SystemExit(f"{job} failed with {name}")


if __name__ == "__main__":
    main()
