"""Makes random copies between the host and a GPU, and prints a line with all that can be seen of each.

copy_search.py stock|installed [FOLDER OF SHIMS]
"""

import contextlib
import logging
import os
import pathlib
import random
import sys
import threading
import warnings
import zlib

import pinpool.torch
import torch

TYPES = [torch.uint8, torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex64]
LAYOUTS = {
    "plain": lambda t: t[:-1],
    "offset": lambda t: t.view(-1)[1 : t[1:].numel() + 1].view_as(t[1:]),
    "channels last": lambda t: t[1:].contiguous(memory_format=torch.channels_last),
    "permuted": lambda t: t[1:].transpose(0, 3).contiguous().transpose(0, 3),
    "gaps": lambda t: torch.cat([t[1:], t[1:]], 3)[..., ::2],
    "expanded": lambda t: t[:1].expand_as(t[1:]),
}
noise = torch.randint(100, (16 << 20,), dtype=torch.uint8, generator=torch.manual_seed(0))


def make(draw, shape, dtype, device, layout):
    start = draw.randrange(1000)
    whole = noise[start : start + (shape[0] + 1) * shape[1] * shape[2] * shape[3]].to(device)
    values = whole * (1 + 2j) if dtype.is_complex else whole % 2 if dtype == torch.bool else whole
    tensor = LAYOUTS[layout](values.to(dtype, copy=True).view(shape[0] + 1, *shape[1:]))
    tensor = tensor.conj() if draw.random() < 0.4 else tensor
    return torch._neg_view(tensor) if dtype != torch.bool and draw.random() < 0.1 else tensor


def checksum(tensor):
    """Of the whole storage, so that a write beside the tensor shows. It is read through pinned memory."""
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return zlib.crc32(torch.empty_like(whole, device="cpu", pin_memory=True).copy_(whole).numpy())


def case(seed, setting):
    draw = random.Random(seed)
    dtype, is_upload, non_blocking = draw.choice(TYPES), draw.random() < 0.5, draw.random() < 0.5
    other = draw.choice(TYPES[:-1]) if draw.random() < 0.2 and not dtype.is_complex else dtype
    shape = (draw.randint(2, 6), draw.randint(3, 5), draw.randint(100, 500), draw.choice([7, 511, 640, 640]))
    layout = draw.choice([*LAYOUTS] + ["plain"] * 4)
    target_layout = draw.choice([layout if layout != "expanded" else "plain"] * 12 + list(LAYOUTS))
    with torch.cuda.stream(draw.choice([torch.cuda.default_stream()] + [torch.cuda.Stream()] * 3)):
        source = make(draw, shape, dtype, "cpu" if is_upload else "cuda", layout)
        target = make(draw, shape, other, "cuda" if is_upload else "cpu", target_layout)
        if draw.random() < 0.8:
            # The copy must follow this late write, on a stream that is held shut until then.
            late = (target if is_upload else source).untyped_storage()
            late = torch.empty(0, dtype=torch.uint8, device="cuda").set_(late)
            torch.cuda._sleep(30_000_000), late.zero_(), late[::16].fill_(1)
        makes_target, error = draw.random() < 0.3, None
        try:
            with setting():
                if makes_target:
                    target = source.to(target.device, other, non_blocking)
                else:
                    target.copy_(source, non_blocking)
        except RuntimeError as raised:
            error = str(raised).splitlines()[0]
        if setting is capturing and not error:
            # The graph is never launched, so a new target has no values.
            return seed, "captured"
        if target.is_pinned() and (source.is_conj() or source.is_neg()):
            # PyTorch flips the signs on the host while its own copy still runs, so the bytes are a race.
            return seed, "raced"
        if is_upload:
            source.untyped_storage().fill_(0)
        elif target.is_pinned():
            torch.cuda.current_stream().synchronize()
        else:
            # A download to ordinary memory is whole on return, whatever `non_blocking` says.
            error = (
                error,
                zlib.crc32(torch.empty(0, dtype=torch.uint8).set_(target.untyped_storage()).numpy()),
            )
        seen = target.stride(), target.is_conj(), target.is_neg(), target.is_pinned(), target._version
        return (
            seed,
            shape,
            dtype,
            other,
            layout,
            target_layout,
            is_upload,
            non_blocking,
            error,
            seen,
            checksum(target),
        )


@contextlib.contextmanager
def debugging(mode):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(0)


@contextlib.contextmanager
def capturing():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        yield


def on_threads(seeds):
    lines = {}
    work = lambda seed: lines.update({seed: case(seed, contextlib.nullcontext)})  # noqa: E731
    threads = [threading.Thread(target=work, args=[seed]) for seed in seeds]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    return [lines[seed] for seed in seeds]


def returns_early(mib):
    """Whether a `non_blocking` upload of ordinary memory returns while its stream is held shut."""
    source, target = noise.repeat(4)[: mib << 20], torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
    torch.cuda._sleep(200_000_000)
    (opened := torch.cuda.Event()).record()
    target.copy_(source, non_blocking=True)
    is_early = not opened.query()
    torch.cuda.synchronize()
    return is_early


if sys.argv[1] == "installed":
    from pinpool._pytorch.shims import build

    build.SOURCES = pathlib.Path(sys.argv[2]) if sys.argv[2:] else build.SOURCES
    logging.disable(), pinpool.torch.install()
warnings.simplefilter("ignore")
first, rounds = int(os.environ.get("SEARCH_SEED", 0)), int(os.environ.get("SEARCH_ROUNDS", 180))
for seed in range(first, first + rounds):
    if seed % 12 == 0:
        print(*on_threads([seed + turn / 4 for turn in range(4)]), sep="\n")
    elif seed % 12 == 1:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(
                case(seed, lambda: debugging("warn")), sum("synchronizing" in str(w.message) for w in caught)
            )
    else:
        print(
            case(seed, {2: lambda: debugging("error"), 3: capturing}.get(seed % 12, contextlib.nullcontext))
        )
print("returns early:", {mib: returns_early(mib) for mib in (1, 3, 4, 16, 64)})
print(pinpool.torch.activity()["staged_bytes"] >> 20)
