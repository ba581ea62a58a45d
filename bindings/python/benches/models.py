"""Whole models on a GPU: moving, loading and saving them. See docs/benchmarks.md.

    python models.py JOB [--installed] [--checkpoint FILE]

Each job wants a process of its own. It needs transformers and psutil, and 20 GB free for temporary files.
"""

import argparse
import importlib
import mmap
import os
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pinpool.torch
import psutil
import torch


def seconds(work: Callable[[], object]) -> float:
    """Freeing the result is not timed."""
    torch.cuda.synchronize()
    start, _result = time.perf_counter(), work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def row(name: str, *figures: object) -> None:
    print(name, *(f"{x:.4g}" if isinstance(x, float) else x for x in figures), sep="\t", flush=True)


def llama(kind: str, layers: int, words: int) -> tuple[Any, int]:
    """A model with the layers of Llama 3 8B and random weights, on the GPU, and its bytes."""
    import transformers

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=words, num_hidden_layers=layers, use_cache=False, **sizes)
    transformers.logging.disable_progress_bar()
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = getattr(transformers, kind)(config).eval().requires_grad_(False)
    return model, sum(weight.nbytes for weight in model.parameters())


def host_used() -> int:
    """Linux keeps freed pages on a list for each core, hundreds of MB in all, and counts them as used."""
    memory, listed = psutil.virtual_memory(), re.findall(r"count: +(\d+)", Path("/proc/zoneinfo").read_text())
    return int(memory.total - memory.available) - sum(map(int, listed)) * mmap.PAGESIZE


def moves(folder: Path) -> None:
    """Plain PyTorch and transformers, for a run with `--installed` and one without. Each is done twice."""
    model, size = llama("LlamaForCausalLM", 14, 128256)
    model.save_pretrained(folder)
    state = {str(n): torch.rand(32 << 20, device="cuda") for n in range(32)}
    jobs: dict[str, Callable[[], object]] = {
        "to(cpu)": lambda: model.to("cpu"),
        "to(cuda)": lambda: model.to("cuda"),
        "to(cpu, non_blocking)": lambda: model.to("cpu", non_blocking=True),
        "to(cuda, non_blocking)": lambda: model.to("cuda", non_blocking=True),
        "from_pretrained": lambda: model.from_pretrained(folder, device_map="cuda"),
        "torch.save, 2.1 GB": lambda: torch.save(state, folder / "state.pt"),
        "torch.load, 2.1 GB": lambda: torch.load(folder / "state.pt", "cuda", mmap=True),
        "torch.load without mmap": lambda: torch.load(folder / "state.pt", "cuda"),
    }
    times = [[seconds(job) for job in jobs.values()] for _ in range(2)]
    for name, *both in zip(jobs, *times, strict=True):
        row(f"{name}, s", *both)
    prompt = torch.arange(16, device="cuda")[None]
    importlib.import_module("accelerate").cpu_offload(model, execution_device="cuda")
    row("a pass under cpu_offload, s", *(seconds(lambda: model(prompt)) for _ in range(2)))


def loads(path: Path) -> None:
    size = path.stat().st_size
    torch.zeros(1, device="cuda")
    for device in ("cuda", "cpu"):
        times = [seconds(lambda: pinpool.torch.load_file(path, device)) for _ in range(4)]  # noqa: B023
        row(f"load_file to {device}, GB/s", *(size / 1e9 / each for each in times))


def cold_loads(path: Path) -> None:
    """Before each, the file is dropped from the page cache. The disk's own rate is that of direct reads."""

    def read_directly() -> None:
        def read(first: int) -> None:
            memory = mmap.mmap(-1, 1 << 20)
            for offset in range(first << 20, size, 16 << 20):
                os.preadv(file, [memory], offset)

        file = os.open(path, os.O_RDONLY | os.O_DIRECT)
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(read, range(16)))
        os.close(file)

    def rate(work: Callable[[], object], is_cold: bool = True) -> float:
        with open(path, "rb") as file:
            if is_cold:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return size / 1e9 / seconds(work)

    size, load = path.stat().st_size, lambda: pinpool.torch.load_file(path, "cuda")
    reference = importlib.import_module("safetensors.torch").load_file
    row("safetensors, cold, GB/s", rate(lambda: reference(path, "cuda")))
    for _ in range(2):
        row(
            "direct reads; load_file, cold; and again, GB/s",
            rate(read_directly),
            rate(load),
            rate(load, False),
        )


def saves(folder: Path) -> None:
    state = dict(list(llama("LlamaModel", 18, 8192)[0].state_dict().items())[:82])
    size, before = sum(tensor.nbytes for tensor in state.values()), host_used()
    layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True, device="cuda")
    model, batch = torch.nn.TransformerEncoder(layer, 6), torch.rand(8, 512, 1024, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())

    def train(is_done: Callable[[], bool]) -> float:
        """The mean time of a step."""
        start, steps = time.perf_counter(), 0
        while not is_done() or not steps:
            optimizer.zero_grad()
            (loss := model(batch).mean()).backward()
            optimizer.step()
            steps += loss.item() is not None
        return (time.perf_counter() - start) / steps

    def save(name: str, meanwhile: Callable[[Callable[[], bool]], float]) -> tuple[float, float, float]:
        start = time.perf_counter()
        saving = pinpool.torch.save_async(state, folder / name)
        stop, result = time.perf_counter() - start, meanwhile(saving.done)
        saving.result()
        return stop, time.perf_counter() - start, result

    def clear() -> None:
        for file in folder.iterdir():
            file.unlink()
        os.sync()

    def write_from_host() -> None:
        with open(folder / "plain", "wb") as file:
            file.write(on_host.numpy().data)
            file.flush()
            os.fsync(file.fileno())

    torch.cuda.synchronize()
    stop, synced, held = save("first.safetensors", lambda _: (host_used() - before) / size)
    row(f"the first save of {size / 1e9:.2f} GB: stop, s; synced, s; host memory", stop, synced, held)
    pinpool.torch.install()
    on_gpu = torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
    on_host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    row("one pinned download, s", statistics.median(seconds(lambda: on_host.copy_(on_gpu)) for _ in range(3)))
    for _ in range(2):
        clear()
        row("writing and syncing from host memory, s", seconds(write_from_host))
        clear()
        row("a later save: stop, s; synced, s", *save("later.safetensors", lambda _: 0)[:2])
    train(lambda: True)
    for name in ("state.safetensors", "state.pt"):
        clear()
        until = time.perf_counter() + 1.5
        alone = train(lambda: time.perf_counter() > until)  # noqa: B023
        stop, synced, beside = save(name, train)
        row(
            f"{name}: stop, s; synced, s; a step alone and beside it, ms",
            stop,
            synced,
            1e3 * alone,
            1e3 * beside,
        )


def trained(layers: int) -> tuple[Any, torch.optim.Optimizer]:
    """A Llama, and an optimizer whose state is twice as large."""
    model = llama("LlamaForCausalLM", layers, 8192)[0].requires_grad_()
    optimizer, prompt = torch.optim.AdamW(model.parameters()), torch.arange(16, device="cuda")[None]
    model(prompt, labels=prompt).loss.backward()
    optimizer.step()
    return model, optimizer


def five_saves(folder: Path) -> None:
    """The files of a checkpoint of Hugging Face's Trainer, each through `save_async`."""
    model, optimizer = trained(2)
    size = 3 * sum(weight.nbytes for weight in model.parameters())
    states = {"model.safetensors": model.state_dict(), "optimizer.pt": optimizer.state_dict()}
    states |= {"scheduler.pt": {"step": 1}, "rng.pth": torch.get_rng_state(), "arguments.bin": {"rate": 0.1}}
    stops: list[float] = []
    savings: list[Any] = []
    for turn in range(3):
        (into := folder / str(turn)).mkdir()
        save = lambda: savings.extend(pinpool.torch.save_async(states[name], into / name) for name in states)  # noqa: B023, E731
        stops.append(seconds(save))
        savings[-1].result()
    on_gpu = torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
    on_host = torch.from_numpy(pinpool.Pool("100%", source="auto").empty(size, "uint8"))
    row(f"five saves of {size / 1e9:.2f} GB in all: each turn's stop, s", *stops)
    row("one pinned download, s", statistics.median(seconds(lambda: on_host.copy_(on_gpu)) for _ in range(3)))


def frameworks(folder: Path) -> None:
    """How long each one's own save stops training, for a run with `--installed` and one without."""
    import accelerate
    import transformers

    dcp = importlib.import_module("torch.distributed.checkpoint")
    model, optimizer = trained(1)
    arguments = transformers.TrainingArguments(folder / "trainer", report_to=[])
    trainer = transformers.Trainer(model, arguments, optimizers=(optimizer, None))
    trainer.create_scheduler(10)
    accelerator = accelerate.Accelerator()
    accelerator.prepare(model, optimizer)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    pending: list[Any] = []
    jobs: dict[str, Callable[[], object]] = {
        "Trainer": lambda: trainer._save_checkpoint(model, None),
        "Accelerate": lambda: accelerator.save_state(folder / "accelerate"),
        "async_save": lambda: pending.append(
            dcp.async_save(state, checkpoint_id=folder / "dcp", no_dist=True)
        ),
    }
    for name, job in jobs.items():
        stops = []
        for _ in range(2):
            stops.append(seconds(job))
            while pending:
                pending.pop().result()
            for each in folder.iterdir():
                shutil.rmtree(each)
        row(
            f"{name}, {3 * sum(weight.nbytes for weight in model.parameters()) / 1e9:.2f} GB: stops, s",
            *stops,
        )


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (moves, loads, cold_loads, saves, five_saves, frameworks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--installed", action="store_true", help="call install() first")
    parser.add_argument("--checkpoint", type=Path, help="the file that is loaded")
    options = parser.parse_args()
    if options.job.endswith("loads") != bool(options.checkpoint):
        parser.error("--checkpoint goes with the jobs `loads` and `cold_loads`")
    if options.installed:
        pinpool.torch.install()
    with tempfile.TemporaryDirectory() as scratch:
        jobs[options.job](options.checkpoint or Path(scratch))
