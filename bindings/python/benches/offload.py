"""Offloaded models on a GPU, beside the resident model and diffusers' group offloading. See
docs/benchmarks.md.

    python offload.py JOB [--ways WAY ...]

Each job wants a process of its own. Weights are random, and shapes are real. It needs transformers,
diffusers, psutil, and for some jobs peft, torchao or bitsandbytes.
"""

import argparse
import functools
import gc
import importlib
import itertools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pinpool.torch
import torch
import transformers
from models import host_used, llama, row, seconds
from torch import nn
from torch.utils.checkpoint import checkpoint

Work = Callable[[], torch.Tensor]
load = importlib.import_module


def by_diffusers(model: nn.Module) -> None:
    options = {
        "offload_type": "block_level",
        "num_blocks_per_group": 1,
        "use_stream": True,
        "record_stream": True,
    }
    load("diffusers.hooks").apply_group_offloading(model, torch.device("cuda"), **options)
    # Outside its blocks, diffusers sends a 4-bit layer's scales to the host and never brings them back.
    for name, module in model.named_modules():
        if "blocks." not in name and hasattr(module, "quant_state"):
            module.register_forward_pre_hook(lambda it, _: it.weight.quant_state.to("cuda"))


WAYS: dict[str, Callable[[Any], Any]] = {
    "resident": lambda _: None,
    "offload": pinpool.torch.offload,
    "packed": functools.partial(pinpool.torch.offload, pack=True),
    "unpinned": functools.partial(pinpool.torch.offload, host_budget="512MiB"),
    "half": lambda it: pinpool.torch.offload(it, budget=sum(each.nbytes for each in it.parameters()) // 2),
    **{size: functools.partial(pinpool.torch.offload, budget=size) for size in ("1.3GB", "4GiB", "8GiB")},
    "diffusers": by_diffusers,
}


def compare(
    name: str, ways: list[str], make: Callable[[], tuple[Any, dict[str, Work]]], turns: int = 3
) -> None:
    """Prints the least time of each work in each way, and whether its result is that of the first way.

    diffusers goes before `offload`, whose wrappers would slow its changes of stream.
    """
    expected: dict[str, torch.Tensor] = {}
    for way in options.ways or ways:
        gc.collect()
        torch.manual_seed(0)
        model, works = make()
        size, before = sum(each.nbytes for each in model.parameters()), host_used()
        if way != "resident":
            # Its 4-bit layers would leave their scales on the host, where diffusers does not look for them.
            if way != "diffusers" or options.job != "four_bits":
                model.cpu()
            took = seconds(functools.partial(WAYS[way], model))
            shares = (host_used() - before) / size, pinpool.stats()["models"]["pinned"] / size
            row(f"{name}, {way}: set-up, s; host memory; pinned", took, *shares)
        for what, work in works.items():
            torch.cuda.empty_cache()
            work()
            torch.cuda.reset_peak_memory_stats()
            least = min(seconds(work) for _ in range(turns))
            # A compiled model's first call runs other graphs than its later ones, even when it is resident.
            result = work().cpu()
            is_equal = torch.equal(result, expected.setdefault(what, result))
            row(
                f"{name}, {way}, {what}: ms; GPU, GB; equal",
                1e3 * least,
                torch.cuda.max_memory_allocated() / 1e9,
                is_equal,
            )
        del model, works, work


def text() -> None:
    def make() -> tuple[Any, dict[str, Work]]:
        model, prompts = (
            llama("LlamaModel", 18, 8192)[0],
            [torch.randint(8192, it).cuda() for it in ((1, 16), (4, 4096))],
        )
        return model, {
            f"{it.numel()} tokens": functools.partial(lambda it: model(it)[0], it) for it in prompts
        }

    compare("Llama", ["resident", "diffusers", "offload", "packed", "unpinned", "half"], make, 5)


def mapped() -> None:
    """The Llama at 16 tokens, from files that `from_pretrained` has mapped. The first run saves them.

    To try a cap on memory, run it again in a container that has one, with one of `--ways`.
    """
    folder, prompt = options.folder, torch.arange(16, device="cuda")[None]
    if not (folder / "expected.pt").exists():
        llama("LlamaModel", 18, 8192)[0].save_pretrained(folder)
        model: Any = transformers.LlamaModel.from_pretrained(folder)
        model.cuda()
        torch.save(model(prompt)[0], folder / "expected.pt")
    for way in options.ways or ["offload", "unpinned"]:
        model = None
        gc.collect()
        model, before = transformers.LlamaModel.from_pretrained(folder), host_used()
        size, took = (
            sum(each.nbytes for each in model.parameters()),
            seconds(functools.partial(WAYS[way], model)),
        )
        is_equal = torch.equal(model(prompt)[0], torch.load(folder / "expected.pt"))
        times = [seconds(functools.partial(model, prompt)) for _ in range(2)]
        held = (host_used() - before) / 2**30, pinpool.stats()["models"]["pinned"] / 2**30
        row(
            f"mapped, {way}: set-up, s; ms; GB/s; new GiB; pinned GiB; equal",
            took,
            1e3 * min(times),
            size / 1e9 / min(times),
            *held,
            is_equal,
        )


def sizes() -> None:
    """The pinned bytes of the real model in `--folder`, packed over plain. It needs no GPU."""
    models = [transformers.AutoModel.from_pretrained(options.folder).layers for _ in range(2)]
    plain, packed = (
        pinpool.torch.offload(models[pack], "cpu", pack=bool(pack)).stats()["pinned"] for pack in (0, 1)
    )
    row("its layers: MB; packed over plain", plain / 1e6, packed / plain)


def decoding(model: Any, tokens: int, batch: int = 1) -> Work:
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return lambda: model.generate(
        torch.arange(1, 1 + batch).cuda()[:, None], **lengths, do_sample=False, pad_token_id=0
    )


def fits() -> None:
    """The two models take turns, since the host's cores set the pace, and their speed drifts."""

    def make(has_adapters: bool) -> Any:
        torch.manual_seed(0)
        sizes = {
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_hidden_layers": 16,
            "num_key_value_heads": 8,
        }
        with torch.device("cuda"):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        if has_adapters:
            model = load("peft").get_peft_model(model, load("peft").LoraConfig(target_modules="all-linear"))
        return model.eval()

    for has_adapters in (False, True):
        models = [make(has_adapters) for _ in range(2)]
        WAYS["8GiB"](models[1])
        works = [decoding(model, 8) for model in models]
        is_equal = torch.equal(*(work() for work in works))
        pairs = [[seconds(work) for work in works] for _ in range(20)]
        row(
            f"a token, adapters {has_adapters}: resident, ms; all fits, ms; median ratio of a pair; equal",
            *(min(it) * 125 for it in zip(*pairs, strict=True)),
            statistics.median(ours / resident for resident, ours in pairs),
            is_equal,
        )


def flux(prepare: Callable[[Any], object], batch: int = 1) -> tuple[Any, dict[str, Work]]:
    """18 layers of FLUX, at 1,024 by 1,024."""
    shapes = {"hidden_states": (4096, 64), "encoder_hidden_states": (512, 4096), "pooled_projections": (768,)}
    with torch.device("cuda"):
        model = load("diffusers").FluxTransformer2DModel(num_layers=6, num_single_layers=12).eval()
        given = {name: torch.randn(batch, *shape) for name, shape in shapes.items()}
        given |= {
            "timestep": torch.ones(batch),
            "img_ids": torch.zeros(4096, 3),
            "txt_ids": torch.zeros(512, 3),
        }
    prepare(model)
    return model, {f"a step of {batch}": lambda: model(**given).sample}


def in_float8(model: Any) -> None:
    library = load("torchao.quantization")
    library.quantize_(model, library.Float8DynamicActivationFloat8WeightConfig())


def in_four_bits(model: Any) -> None:
    layers = load("bitsandbytes.nn")
    for parent in list(model.modules()):
        for name, old in parent.named_children():
            if type(old) is nn.Linear:
                new = layers.Linear4bit(
                    old.in_features, old.out_features, compute_dtype=torch.bfloat16, device="meta"
                )
                new.weight, new.bias = (
                    layers.Params4bit(old.weight.data, quant_type="nf4").to("cuda"),
                    old.bias,
                )
                setattr(parent, name, new)


def image() -> None:
    compare("FLUX", ["resident", "diffusers", "offload", "packed"], lambda: flux(lambda _: None), 5)


# The host's cores set the pace of a quantized step, and their speed drifts, so those take more turns.
def float8() -> None:
    compare("FLUX in float8", ["resident", "diffusers", "offload"], lambda: flux(in_float8), 20)


def four_bits() -> None:
    compare("FLUX in 4 bits", ["resident", "diffusers", "offload"], lambda: flux(in_four_bits), 20)


def compiled() -> None:
    for batch in options.batches or [8]:
        torch.compiler.reset()
        make = functools.partial(flux, lambda it: it.compile_repeated_blocks(), batch)
        compare("FLUX, compiled", ["resident", "offload"], make, 2)


def experts() -> None:
    """12 layers of Qwen3-30B-A3B. Each of `--batches` is also timed with the choice of its way forced."""

    def make() -> tuple[Any, dict[str, Work]]:
        sizes = {"hidden_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 32, "head_dim": 128}
        config = transformers.Qwen3MoeConfig(
            **sizes, moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8
        )
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config).eval()
        shapes = [(1, 2048), *((batch, 1) for batch in options.batches)]
        prompts = {f"{shape} tokens": torch.randint(1000, shape).cuda() for shape in shapes}
        works: dict[str, Work] = {
            name: functools.partial(lambda it: model.model(it)[0], it) for name, it in prompts.items()
        }
        return model, {"4 tokens": decoding(model, 4), **works}

    compare("experts", ["resident", "4GiB"], make, 2)
    for name, picks in {"in place": float("inf"), "mirrored": 0}.items() if options.batches else ():
        vars(load("pinpool._offload.layers"))["_PICKS_PER_EXPERT"] = picks
        compare(f"experts, always {name}", ["4GiB"], make, 1)


class Adapted(nn.Module):
    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, 16, bias=False, device="cuda")
        self.up = nn.Linear(16, base.out_features, bias=False, device="cuda")

    def forward(self, x: torch.Tensor) -> Any:
        return self.base(x) + self.up(self.down(x))


def adapt(model: nn.Module, names: tuple[str, ...]) -> torch.optim.Optimizer:
    model.requires_grad_(False)
    for parent, name in itertools.product(list(model.modules()), names):
        if hasattr(parent, name):
            setattr(parent, name, Adapted(getattr(parent, name)))
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5, fused=True)


def stepping(optimizer: torch.optim.Optimizer, forward: Work, steps: int = 1) -> Work:
    @torch.enable_grad()
    def train() -> torch.Tensor:
        for _ in range(steps):
            forward().float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.cat([each.detach().flatten() for each in optimizer.param_groups[0]["params"]])

    return train


def tuned_llama(
    count: int, shapes: list[tuple[int, int]], steps: int, prepare: Callable[[Any], object]
) -> tuple[Any, dict[str, Work]]:
    """Adapters of rank 16 on bare layers, each of which is recomputed in the backward pass."""
    model = llama("LlamaModel", count, 8)[0]
    layers, rotary = model.layers, model.rotary_emb
    prepare(layers)
    optimizer = adapt(layers, ("q_proj", "v_proj"))

    def forward(shape: tuple[int, int]) -> Any:
        x = torch.randn(
            *shape, 4096, device="cuda", generator=torch.Generator("cuda").manual_seed(1)
        ).requires_grad_()
        angles = rotary(x, torch.arange(shape[1], device="cuda")[None])
        for layer in layers:
            x = checkpoint(layer, x, position_embeddings=angles, use_reentrant=False)
        return x

    return layers, {
        f"{a * b} tokens": stepping(optimizer, functools.partial(forward, (a, b)), steps) for a, b in shapes
    }


def training() -> None:
    """Attention's backward pass is not deterministic here, so the adapters may differ."""
    compare(
        "adapters",
        ["resident", "offload", "1.3GB", "packed"],
        lambda: tuned_llama(18, [(2, 2048), (8, 2048)], 1, lambda _: None),
        2,
    )


def same_bits() -> None:
    """20 steps with deterministic algorithms, which need CUBLAS_WORKSPACE_CONFIG=:4096:8. Then 200."""

    def tuned_flux() -> tuple[Any, dict[str, Work]]:
        model, works = flux(lambda it: it.enable_gradient_checkpointing())
        del model.transformer_blocks[1:], model.single_transformer_blocks[3:]
        return model, {"20 steps": stepping(adapt(model, ("to_q", "to_v")), works["a step of 1"], 20)}

    torch.use_deterministic_algorithms(True)
    for name, make in {
        "Llama": lambda: tuned_llama(4, [(1, 256)], 20, lambda _: None),
        "Llama in 4 bits": lambda: tuned_llama(4, [(1, 256)], 20, in_four_bits),
        "FLUX": tuned_flux,
    }.items():
        results = []
        for way in options.ways or ["resident", "offload", "packed"]:
            torch.manual_seed(0)
            model, works = make()
            WAYS[way](model)
            results += [work() for work in works.values()]
        row(f"{name}: the adapters are equal", all(torch.equal(results[0], each) for each in results[1:]))
    model, works = tuned_llama(3, [(1, 256)], 20, in_four_bits)
    WAYS["offload"](model)
    process, held = load("psutil").Process(), []
    for work in [*works.values()] * 10:
        work()
        held.append((torch.cuda.memory_reserved() >> 20, process.memory_info().rss >> 20))
    row("MiB on the GPU and the host, after 20 steps and 200", held[0], held[-1])


if __name__ == "__main__":
    jobs = {
        job.__name__: job
        for job in (
            text,
            mapped,
            sizes,
            fits,
            image,
            float8,
            four_bits,
            compiled,
            experts,
            training,
            same_bits,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--ways", nargs="+", choices=WAYS, help="in place of the job's own")
    parser.add_argument(
        "--batches", nargs="+", type=int, default=[], help="sizes for `experts` and `compiled`"
    )
    parser.add_argument("--folder", type=Path, help="a model's, for `mapped` and `sizes`")
    options = parser.parse_args()
    if (options.job in ("mapped", "sizes")) != bool(options.folder):
        parser.error("--folder goes with the jobs `mapped` and `sizes`")
    if options.job != "sizes":
        pinpool.torch.install()
    torch.set_default_dtype(torch.bfloat16)
    with torch.no_grad():
        jobs[options.job]()
