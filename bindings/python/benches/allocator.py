"""PyTorch's pinned allocator, stock and tuned, beside pinpool's. See docs/benchmarks.md.

    python allocator.py JOB [--allocators NAME ...] [--traces FILE ...]

Each allocator runs the job in a process of its own.
"""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import pinpool.torch
import torch

TUNED = "pinned_use_cuda_host_register:True,pinned_num_register_threads:8,pinned_use_background_threads:True"
ALLOCATORS = ["stock", "tuned", "pinpool", "expandable"]


def pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def held() -> int:
    return int(torch.cuda.host_memory_stats()["allocated_bytes.peak"])


def seconds(step: Callable[[], object], steps: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def median(step: Callable[[], object], steps: int) -> float:
    return statistics.median([seconds(step, steps) for _ in range(10)][1:])


def forget() -> None:
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_host_memory_stats()


def tensors(traces: list[Path]) -> dict[str, object]:
    figures: dict[str, object] = {}
    few = [pinned(size) for size in (100, 4096, 300_000, 600_000)]
    figures["under 1 MiB, MiB held"] = held() / 2**20
    few.clear()
    forget()
    figures |= {"4.5 GiB, s": seconds(lambda: pinned(9 << 29)), "GiB held": held() / 2**30}
    forget()
    small, large, on_gpu = (
        pinned(4096),
        pinned(1 << 30),
        torch.empty(1 << 30, dtype=torch.uint8, device="cuda"),
    )
    target = on_gpu[:4096]
    figures["empty, us"] = 1e6 * median(lambda: pinned(4096), 20_000)
    figures["4 KiB copy, us"] = 1e6 * median(lambda: target.copy_(small, non_blocking=True), 10_000)
    figures["1 GiB copy, GB/s"] = 2**30 / 1e9 / median(lambda: on_gpu.copy_(large, non_blocking=True), 2)
    small = large = on_gpu
    for trace in traces:
        forget()
        live, now, peak = {}, 0, 0
        with trace.open(newline="") as rows:
            for row in csv.DictReader(rows):
                if row["action"] == "lease":
                    live[row["id"]] = pinned(int(row["bytes"]))
                    now += len(live[row["id"]])
                    peak = max(peak, now)
                else:
                    now -= len(live.pop(row["id"]))
        live.clear()
        figures[trace.stem] = held() / peak
    return figures


def training() -> float:
    import torchvision

    data = torchvision.datasets.FakeData(1536, transform=torchvision.transforms.ToTensor())
    model = torchvision.models.resnet18(num_classes=10).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for images, labels in torch.utils.data.DataLoader(data, 64, num_workers=8, pin_memory=True):
        output = model(images.cuda(non_blocking=True))
        loss = torch.nn.functional.cross_entropy(output, labels.cuda(non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return float(loss.item())


def offloaded_cache() -> float:
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 8, "num_attention_heads": 8}
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, pad_token_id=0)).eval()
        prompt = torch.randint(1, 1000, (4, 600))
    return float(model.generate(prompt, max_new_tokens=32, cache_implementation="offloaded").sum())


def compiled_graphs() -> float:
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()).cuda()
    step = torch.compile(model, mode="reduce-overhead")
    with torch.no_grad():
        inputs = (torch.randn(300, 256).pin_memory().cuda(non_blocking=True) for _ in range(200))
        return sum(float(step(batch).sum()) for batch in inputs)


def programs(_: list[Path]) -> dict[str, object]:
    """Each runs twice, and the second run is timed. Its result must be the same under every allocator."""
    torch.backends.cudnn.deterministic = True
    figures: dict[str, object] = {}
    for program in (training, offloaded_cache, compiled_graphs):
        for _run in range(2):
            torch.manual_seed(0)
            forget()
            start, result = time.perf_counter(), program()
        figures[program.__name__] = (
            f"{result!r} in {time.perf_counter() - start:.2f} s, {held() / 2**20:.0f} MiB"
        )
    return figures


def main() -> None:
    jobs = {"tensors": tensors, "programs": programs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=ALLOCATORS)
    parser.add_argument("--traces", nargs="*", type=Path, default=[])
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.child:
        for name in options.allocators:
            environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": TUNED if name == "tuned" else ""}
            subprocess.run([sys.executable, *sys.argv, "--child", name], env=environment, check=True)
        return
    if options.child in ("pinpool", "expandable"):
        pinpool.torch.install(source=None if options.child == "pinpool" else options.child)
    torch.zeros(1, device="cuda")
    for name, figure in jobs[options.job](options.traces).items():
        print(
            options.child,
            name,
            f"{figure:.3f}" if isinstance(figure, float) else figure,
            sep="\t",
            flush=True,
        )


if __name__ == "__main__":
    main()
