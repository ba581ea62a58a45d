"""PyTorch's copies of ordinary memory, with and without `install()`. See docs/benchmarks.md.

    python copies.py [JOB ...]

Stock PyTorch and pinpool each have their own processes, which take turns. Times are medians, in microseconds.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from multiprocessing.connection import Connection

import pinpool.torch
import torch

KIB, MIB = 1 << 10, 1 << 20
ORDINARY = "up", "down", "down, new"
# The kind of copy, its bytes, and how many threads make such copies at once, each on its own stream.
Case = tuple[str, int, int]


@cache
def prepare(kind: str, size: int, _thread: int) -> tuple[Callable[[], object], torch.cuda.Stream]:
    on_host = torch.randint(256, (size,), dtype=torch.uint8, pin_memory=kind == "pinned")
    on_gpu, other = on_host.cuda(), on_host.cuda()
    copies: dict[str, Callable[[], object]] = {
        "up": lambda: on_gpu.copy_(on_host),
        "down": lambda: on_host.copy_(on_gpu),
        "down, new": on_gpu.cpu,
        "pinned": lambda: on_gpu.copy_(on_host),
        "on the GPU": lambda: other.copy_(on_gpu),
    }
    return copies[kind], torch.cuda.Stream()


def serve(installs: bool, orders: Connection) -> None:
    if installs:
        pinpool.torch.install()
    threads = ThreadPoolExecutor()

    def work(kind: str, size: int, thread: int) -> None:
        copy, stream = prepare(kind, size, thread)
        with stream:
            for _ in range(repeats(size)):
                copy()
        stream.synchronize()

    cores = sorted(os.sched_getaffinity(0))
    while order := orders.recv():
        (kind, size, count), place = order
        # Cores differ in speed, so in each turn both sides start on the same one.
        os.sched_setaffinity(0, [cores[place % len(cores)]])
        os.sched_setaffinity(0, cores)
        start = time.perf_counter()
        others = [threads.submit(work, kind, size, thread) for thread in range(1, count)]
        work(kind, size, 0)
        for other in others:
            other.result()
        orders.send((start, time.perf_counter()))


def repeats(size: int) -> int:
    return min(500, max(1, 256 * MIB // size))


def compare(cases: list[Case], processes: int, samples: int) -> None:
    sides = [[multiprocessing.Pipe() for _ in range(processes)] for _ in range(2)]
    for installs, pipes in enumerate(sides):
        for _, theirs in pipes:
            multiprocessing.get_context("fork").Process(target=serve, args=(installs, theirs)).start()

    def sample(side: int, case: Case, turn: int) -> float:
        for rank, (ours, _) in enumerate(sides[side]):
            ours.send((case, turn + 2 * rank))
        starts, ends = zip(*(ours.recv() for ours, _ in sides[side]), strict=True)
        return float(1e6 * (max(ends) - min(starts)) / repeats(case[1]))

    for case in cases:
        turns = [(sample(0, case, turn), sample(1, case, turn)) for turn in range(1 + samples)][1:]
        stock, ours = map(statistics.median, zip(*turns, strict=True))
        print(processes, *case, f"{stock:.1f}", f"{ours:.1f}", f"{stock / ours:.2f}x", sep="\t", flush=True)
    for pipe, _ in sides[0] + sides[1]:
        pipe.send(None)


def sizes() -> None:
    cases = [(kind, size, 1) for kind in ORDINARY for size in (3 * MIB, 4 * MIB, 16 * MIB, 256 * MIB)]
    compare(cases + [(kind, size, 4) for kind in ORDINARY for size in (4 * MIB, 64 * MIB)], 1, 11)


def passed() -> None:
    """The copies that PyTorch still makes. It takes more samples to see a difference this small."""
    cases = [(kind, size, 1) for kind in ORDINARY for size in (4, 4 * KIB, 256 * KIB, MIB, 3 * MIB - 1)]
    cases += [(kind, size, 1) for kind in ("pinned", "on the GPU") for size in (4 * KIB, 3 * MIB, 16 * MIB)]
    compare(cases, 1, 32)


def ranks() -> None:
    compare([(kind, size, 1) for kind in ORDINARY for size in (4 * MIB, 64 * MIB)], 8, 5)


if __name__ == "__main__":
    jobs = {"sizes": sizes, "passed": passed, "ranks": ranks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", choices=jobs)
    print("processes", "copy", "bytes", "threads", "stock", "pinpool", "ratio", sep="\t", flush=True)
    for job in parser.parse_args().jobs or jobs:
        jobs[job]()
