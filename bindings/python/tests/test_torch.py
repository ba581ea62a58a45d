"""`pinpool.torch.install()`. It lasts for a whole process, so each test runs in one of its own."""

import importlib.metadata
import importlib.util
import os
import pathlib
import shutil

import pytest
from conftest import HERE, needs_driver, needs_gpu, needs_shims, run

pytestmark = [
    needs_shims,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="it needs PyTorch"),
]

# Prints how many of four kinds of copy read their own bytes, though the tensor was dropped meanwhile.
IN_FLIGHT = """
    import logging, pathlib, sys, torch, pinpool.torch
    before = torch.full((1 << 20,), 1, dtype=torch.uint8).pin_memory()
    if sys.argv[1:]:
        logging.disable()
        pinpool._pytorch.shims.build.SOURCES = pathlib.Path(sys.argv[1])
    pinpool.torch.install()
    right, streams = [], [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    on_gpu = [torch.zeros(1 << 20, dtype=torch.uint8, device="cuda") for _ in streams]
    pinned = lambda byte: torch.full((1 << 20,), byte, dtype=torch.uint8, pin_memory=True)
    warm = [pinned(0) for _ in range(20)], torch.cuda._sleep(1), bool((on_gpu[0] == 1).all())
    del warm
    for view, used in [
        (lambda t: t, streams[:1]),
        (lambda t: t[1000:], streams[1:]),
        (lambda t: torch.from_numpy(t.numpy()[7:]), streams[2:]),
        (lambda t: before, streams[1:2]),
    ]:
        tensor = view(pinned(1))
        size = len(tensor)
        if tensor is before:
            before = None
        torch.cuda.synchronize()
        for delay, (stream, target) in enumerate(zip(used, on_gpu), 1):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(delay * 100_000_000)
                target[:size].copy_(tensor, non_blocking=True)
        del tensor
        while not used[-1].query():
            others = [pinned(2) for _ in range(8)]
            del others
        torch.cuda.synchronize()
        right.append(all(bool((target[:size] == 1).all()) for target in on_gpu[: len(used)]))
    print(*right)
"""


@needs_driver
def test_the_shim_compiles_and_install_starts_no_driver():
    program = """
        import ctypes, warnings, torch, pinpool
        from conftest import DRIVER
        def has_started():
            if hasattr(DRIVER, "sim_control"):
                return DRIVER.sim_control(b"calls cuInit") > 0
            return DRIVER.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) == 0
        pinpool.torch.install(limit="1GiB")
        pinpool.torch.install()
        with warnings.catch_warnings(record=True) as caught:
            pinpool.torch.install(limit="2GiB")
        print(has_started(), pinpool.torch.stats(), len(caught), pinpool.Pool() and has_started())
    """
    assert run(program, env=HERE) == "False {} 1 True"


def test_a_refused_install_says_why_and_leaves_pytorch_as_it_was(tmp_path):
    program = """
        import os, torch, pinpool.torch
        def refusal(**settings):
            try:
                pinpool.torch.install(**settings)
            except (RuntimeError, ValueError) as error:
                print(str(error).splitlines()[0])
        refusal(limit="lots")
        refusal(source="managed")
        os.environ["CXX"] = "no-such-compiler"
        pinpool._pytorch.shims.build.PREBUILT /= "none"
        refusal(loaders=False)
        torch.__version__ = "2.4.1+cu121"
        refusal()
        print(bool(pinpool._pytorch.shims.build._loaded), pinpool.torch.activity()["pinned_tensors"])
    """
    lines = run(program, env=os.environ | {"TORCH_EXTENSIONS_DIR": str(tmp_path)}).splitlines()
    expected = [
        '"lots" is not a size',
        "must be pinned",
        "install a C++ compiler",
        "this is 2.4.1",
        "False 0",
    ]
    assert len(lines) == len(expected) and all(map(str.__contains__, lines, expected)), lines


def test_a_part_that_cannot_work_gives_one_warning_and_the_others_go_on(tmp_path):
    from pinpool._pytorch.shims import build

    (shutil.copytree(build.SOURCES, tmp_path / "shims") / "copies.cpp").write_text("#error it has changed")
    program = """
        import logging, pathlib, sys, warnings, torch, pinpool.torch
        pinpool._pytorch.shims.build.SOURCES, _ = pathlib.Path(sys.argv[1]), logging.disable()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pinpool.torch.install(), pinpool.torch.install()
        (message,) = [str(warning.message) for warning in caught]
        print(message.split(":")[0], "it has changed" in message)
        warnings.simplefilter("ignore")
        list(torch.utils.data.DataLoader(range(3), num_workers=1, pin_memory=True))
        print(pinpool._install.faults["pinned tensors"], pinpool.torch.activity()["loader_batches"])
    """
    assert run(program, tmp_path / "shims").splitlines() == [
        "pinpool leaves pageable copies to PyTorch True",
        "None 3",
    ]


def test_the_check_of_an_installation_names_every_part_and_fails_if_one_is_broken(tmp_path):
    import pinpool

    report = run("import runpy; runpy.run_module('pinpool', run_name='__main__')")
    assert report.startswith(f"pinpool {importlib.metadata.version('pinpool')},")
    usage = run("import runpy; runpy.run_module('pinpool', run_name='__main__')", "--help")
    assert usage.startswith("usage: python -m pinpool") and "pools:" not in usage
    assert pinpool.__version__ == importlib.metadata.version("pinpool")
    assert all(f"{part}: works" in report for part in ("pinned tensors", "pageable copies", "loaders"))
    assert ("a copy from the GPU" in report) != ("nothing is timed" in report)

    program = (
        "import pinpool.torch, pinpool.__main__ as m\n"
        + "pinpool._pytorch.shims.build.PREBUILT /= 'none'; print(m.main())"
    )
    report = run(program, env=os.environ | {"CXX": "no-such-compiler", "TORCH_EXTENSIONS_DIR": str(tmp_path)})
    assert "pageable copies: does not work" in report and "C++ compiler" in report and report.endswith("\n1")


@pytest.mark.parametrize(
    "addition, unanswered",
    [
        ("// virtual void only_a_comment();\n  int not_virtual(int);", None),
        ("virtual void\n  pin_more(std::function<bool(int)> /*which*/) const {}", "pin_more"),
        ("virtual std::function<void(int)> get_hook() = 0;", "get_hook"),
        ("virtual void empty_cache(bool deeply) {}", "empty_cache"),
    ],
)
def test_a_later_pytorch_is_refused_only_for_a_method_that_the_shim_lacks(tmp_path, addition, unanswered):
    from pinpool._pytorch.shims import build, virtuals

    include, shim = build.headers(), build.SOURCES / "allocator.cpp"
    start = "HostAllocator : public at::Allocator {"
    for header in ("c10/core/Allocator.h", "ATen/core/CachingHostAllocator.h"):
        (tmp_path / header).parent.mkdir(parents=True)
        shutil.copy(include / header, tmp_path / header)
    (tmp_path / header).write_text((include / header).read_text().replace(start, f"{start}\n  {addition}"))
    if unanswered:
        with pytest.raises(RuntimeError, match=f"does not answer: {unanswered};"):
            virtuals.flags(tmp_path, shim)
    else:
        assert "-DHAS_release_pool" in virtuals.flags(tmp_path, shim)


@needs_gpu
def test_a_tensor_dropped_in_flight_is_not_reused():
    assert run(IN_FLIGHT) == "True True True True"


@needs_gpu
def test_the_test_above_fails_without_record_event(tmp_path):
    from pinpool._pytorch.shims import build

    source = shutil.copytree(build.SOURCES, tmp_path / "shims") / "allocator.cpp"
    source.write_text(source.read_text().replace("if (hooks->record(", "if (false && hooks->record("))
    assert run(IN_FLIGHT, source.parent).startswith("False False False")


@needs_gpu
def test_every_way_of_pinning_uses_the_pool_and_the_statistics_follow():
    program = """
        import torch, pinpool
        pinpool.torch.install()
        stat = lambda name: torch.cuda.host_memory_stats()[name]
        size, on_gpu = 300 << 20, torch.arange(1000, device="cuda")
        tensors = [
            torch.empty(size, dtype=torch.uint8, pin_memory=True),
            torch.arange(1000).pin_memory(),
            on_gpu.to("cpu", non_blocking=True),
            next(iter(torch.utils.data.DataLoader(range(1000), 1000, pin_memory=True))),
        ]
        torch.cuda.synchronize()
        assert all(tensor.is_pinned() for tensor in tensors)
        assert all(torch.equal(tensor, torch.arange(1000)) for tensor in tensors[1:])
        assert torch.equal(tensors[1].clone().resize_(5000)[:1000], tensors[2].resize_(5000)[:1000])
        assert torch.empty(0, pin_memory=True).cuda(non_blocking=True).numel() == 0
        assert pinpool.torch.activity()["pinned_tensors"] >= 4
        assert size + 56_000 <= stat("active_bytes.current") <= pinpool.torch.stats()["leased"] + 4096
        assert size < stat("allocated_bytes.current") < size * 1.2 and stat("num_host_alloc") >= 2
        del tensors
        torch._C._host_emptyCache()
        assert pinpool.torch.stats()["reserved"] == 0 and stat("allocated_bytes.peak") > size
        torch.cuda.reset_peak_host_memory_stats()
        torch.cuda.reset_accumulated_host_memory_stats()
        assert stat("allocated_bytes.peak") < size and stat("active_bytes.allocated") == 0
        try:
            torch.empty(1 << 50, dtype=torch.uint8, pin_memory=True)
        except torch.OutOfMemoryError as error:
            print(error)
        at_exit = torch.ones(1 << 20, pin_memory=True)
        torch.cuda._sleep(100_000_000), at_exit.cuda(non_blocking=True)
    """
    assert "cannot lease 1125899906842624 bytes" in run(program)


@needs_gpu
def test_a_captured_block_outlives_its_replays():
    program = """
        import torch, pinpool
        pinned = lambda value: torch.full((1 << 18,), value, pin_memory=True)
        earlier, graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        results = torch.zeros(2, 1 << 18).cuda()
        with torch.cuda.graph(earlier):
            results.add_(1)
        pinpool.torch.install()
        del earlier
        outside, used_before, side = pinned(3.0), pinned(5.0), torch.cuda.Stream()
        with torch.cuda.stream(side):
            torch.cuda._sleep(1)
            used_before.cuda(non_blocking=True)
        with torch.cuda.graph(graph, stream=side):
            del used_before
            torch.cuda._sleep(200_000_000)
            results[0].copy_(outside, non_blocking=True)
            results[1].copy_(pinned(4.0), non_blocking=True)
        del outside
        for last in (False, True):
            torch._C._host_emptyCache()
            results.zero_()
            graph.replay()
            if last:
                del graph
            others = [pinned(9.0) for _ in range(40)]
            print(results.unique().tolist())
        del others
        torch._C._host_emptyCache()
        print(pinpool.torch.stats()["reserved"])
    """
    assert run(program).splitlines() == ["[3.0, 4.0]", "[3.0, 4.0]", "0"]


@needs_gpu
def test_a_graph_keeps_its_input_when_an_earlier_graph_of_its_pool_goes_and_the_reserve_stays():
    program = """
        import torch, pinpool
        pinned = lambda value: torch.full((1 << 18,), value, pin_memory=True)
        earlier, later, result = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), torch.zeros(1 << 18).cuda()
        with torch.cuda.graph(earlier):
            result.add_(1)
        pinpool.torch.install(reserve="256MiB")
        pinned(0.0)
        pin_calls = pinpool.torch.stats()["pin_calls"]
        with torch.cuda.graph(later, pool=earlier.pool()):
            result.copy_(pinned(3.0), non_blocking=True)
        print(pinpool.torch.stats()["reserved"] >> 20, pinpool.torch.stats()["pin_calls"] - pin_calls)
        del earlier
        torch._C._host_emptyCache()
        others = [pinned(9.0) for _ in range(40)]
        later.replay()
        print(result.unique().tolist())
    """
    assert run(program).splitlines() == ["256 0", "[3.0]"]


@needs_gpu
def test_note_use_takes_every_kind_of_stream():
    program = """
        import torch, pinpool
        pool = pinpool.Pool()
        torch.cuda._sleep(1)
        for stream in (torch.Stream("cuda"), torch.cuda.Stream(), torch.accelerator.current_stream()):
            tensor = torch.from_numpy(pool.zeros(4096, "uint8"))
            with stream:
                torch.cuda._sleep(200_000_000)
            pinpool.note_use(tensor[5:], stream)
            del tensor
            print(pool.stats()["in_flight"])
            torch.cuda.synchronize()
    """
    assert run(program).split() == ["4096"] * 3


@needs_gpu
def test_forked_workers_read_a_pinned_tensor():
    program = """
        import torch, pinpool
        pinpool.torch.install()
        data = torch.arange(1 << 20).view(64, -1).pin_memory()
        options = dict(batch_size=8, num_workers=2, pin_memory=True, multiprocessing_context="fork")
        batches = [batch.cuda(non_blocking=True) for batch in torch.utils.data.DataLoader(data, **options)]
        print(torch.equal(torch.cat(batches).cpu(), data))
    """
    assert run(program, env=os.environ | {"PYTHONWARNINGS": "ignore"}) == "True"


@needs_gpu
@pytest.mark.parametrize("largest_file", ["unlimited", "0"])
def test_every_question_about_a_pinned_pointer_gets_stocks_answer(largest_file):
    """With no room for a file in memory, the pool has the driver allocate."""
    program = pathlib.Path(__file__).with_name("pointers.py").read_text()
    stock, ours = (run(program, how, largest_file).splitlines() for how in ("stock", "installed"))
    assert ours == stock and len(stock) == 7 * 3


@needs_gpu
def test_copies_are_staged_after_a_capture_has_failed_and_beside_one_that_goes_on():
    program = """
        import threading, torch, pinpool.torch
        pinpool.torch.install()
        on_host, total, graph = torch.rand(4 << 20), torch.zeros(1).cuda(), torch.cuda.CUDAGraph()
        on_gpu, side = torch.empty_like(on_host, device="cuda"), torch.cuda.Stream()
        def is_staged():
            before = pinpool.torch.activity()["staged_bytes"]
            with side:
                on_gpu.copy_(on_host, non_blocking=True)
            print(pinpool.torch.activity()["staged_bytes"] > before)
        with torch.cuda.graph(graph):
            total.add_(1), (other := threading.Thread(target=is_staged)).start(), other.join()
        print(graph.replay() or total.item())
        try:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                total.add_(1).item()
        except RuntimeError:
            on_host.add_(1), is_staged(), print(torch.equal(on_gpu.cpu(), on_host))
    """
    assert run(program).split() == ["True", "1.0", "True", "True"]


@needs_gpu
def test_kept_downloads_add_few_mappings():
    program = """
        import torch, pinpool.torch
        pinpool.torch.install()
        mappings, on_gpu = lambda: len(open("/proc/self/maps").readlines()), torch.rand(1 << 20).cuda()
        _, before = on_gpu.cpu(), mappings()
        kept = [on_gpu.cpu() for _ in range(500)]
        assert all(torch.equal(each.cuda(), on_gpu) for each in kept)
        print(mappings() - before, pinpool.torch.activity()["staged_bytes"] >> 22)
    """
    added, staged = map(int, run(program).split())
    assert added <= 50 and staged > 1000
