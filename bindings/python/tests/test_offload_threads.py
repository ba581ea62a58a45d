"""An offloaded model whose weights are used by other threads, on other streams, and by collectives."""

import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

from conftest import HERE, needs_gpu, run  # noqa: E402
from offloading import LAYER, Stack, is_mirrored, note_mirrored, twins  # noqa: E402
from offloading import late_link as late_link  # noqa: E402
from pinpool._offload import operands, threads, watch  # noqa: E402
from pinpool.torch import offload  # noqa: E402
from test_offload_changes import inside, weight  # noqa: E402

FORMS = pytest.mark.parametrize(
    "options", [{}, {"pack": True}, {"host_budget": 0}], ids=["plain", "packed", "not pinned"]
)
needs_monitoring = pytest.mark.skipif(not hasattr(sys, "monitoring"), reason="it needs Python 3.12")


@pytest.mark.parametrize("how", ["load_state_dict", "data", "in place", "kept views"])
def test_no_write_is_lost_and_no_read_is_wrong_while_another_thread_runs_the_model(device, how):
    model, _, x = twins(lambda: Stack(3), device)
    _, is_done, calls = offload(model, device), threading.Event(), []

    def keep_running():
        while not is_done.is_set():
            with torch.set_grad_enabled(len(calls) % 20 > 10):
                calls.append(model(x).shape)

    kept = [each.data for each in model.parameters() if how == "kept views"]
    running, value = ThreadPoolExecutor(1).submit(keep_running), 0
    try:
        while (value := value + 1) < 1000 or len(calls) < 60 and not running.done():
            if how == "load_state_dict":
                model.load_state_dict(
                    {name: torch.full(it.shape, value) for name, it in model.named_parameters()}
                )
            else:
                [(each.data if how == "data" else each).fill_(value) for each in kept or model.parameters()]
            assert all(bool((each == value).all()) for each in model.parameters())
    finally:
        is_done.set(), running.result()


def test_a_layer_is_not_mirrored_while_another_thread_could_use_a_view_of_it(device):
    model, resident, x = twins(lambda: Stack(3), device)
    offload(model, device)
    seen, view, is_done = note_mirrored(it.up for it in model.layers), weight(model).data, threading.Event()
    threading.Thread(target=is_done.wait, daemon=True).start()
    assert torch.equal(model(x), resident(x))
    del view
    model(x), is_done.set()
    assert seen == [True, False, True, True, True, True]


def test_threads_that_need_each_others_weights_do_not_deadlock(device):
    (first, resident, x), (second, _, _) = (twins(Stack, device) for _ in range(2))
    threads, shared = ThreadPoolExecutor(4), (first.layers[0], resident.layers[0])
    for model, child in zip((first, resident), shared, strict=True):
        through_pool = lambda _, __, out, child=child: threads.submit(child, out).result(20)  # noqa: E731
        model.layers[3].register_forward_hook(through_pool)
    offload(first, device, LAYER), offload(second, device, LAYER)
    work = lambda a, b: [(a(x), weight(a) - weight(b))[1].any() for _ in range(20)]  # noqa: E731
    both = threads.submit(work, first, second), threads.submit(work, second, first)
    assert not any(any(each.result(60)) for each in both) and torch.equal(first(x), resident(x))


class Slow:
    """An operation that reads a tensor's address, and writes there only once it is let go.

    It runs no Python of its own meanwhile, as one that waits for the GPU or for a compiler does not.
    """

    def __init__(self):
        self.lock, self.has_started = threading.Lock(), threading.Event()
        self.lock.acquire()

    def fill(self, tensor):
        """All its work is done when the result is iterated."""
        torch.Tensor.size(tensor), tensor.is_pinned()
        address = torch._C.TensorBase.data_ptr(tensor)
        storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, tensor.nbytes)
        target = torch.empty(0, device=tensor.device).set_(storage)
        self.has_started.set()
        return map(target.fill_, map(self.lock.acquire, [True]))

    def start(self, work):
        self.thread = threading.Thread(target=work, daemon=True, name="slow")
        self.thread.start(), self.has_started.wait(20)

    def finish(self):
        self.lock.release(), self.thread.join()


@FORMS
@pytest.mark.parametrize("how", ["name", "kept view", "list", "call"])
def test_a_layers_call_outlasts_a_long_operation_that_started_in_it(device, options, how):
    model, _, x = twins(lambda: Stack(3), device)
    offload(model, device, **options)
    slow, own = Slow(), weight(model)
    view, everything = own.detach() if how == "kept view" and options else own, list(model.parameters())
    work = {
        "name": lambda: list(slow.fill(own)),
        "kept view": lambda: list(slow.fill(view)),
        "list": lambda: list(slow.fill(*everything[4:5])),
        "call": lambda: list(*map(slow.fill, held := [model.get_parameter("layers.1.up.weight")])) and held,
    }[how]
    model(x), inside(model, 1, lambda: (slow.start(work), threading.Timer(0.8, slow.lock.release).start()))
    model(x), slow.thread.join()
    assert bool((own == 1).all())


def test_a_layer_reads_at_home_while_an_earlier_operation_lasts(device):
    model, resident, x = twins(lambda: Stack(3), device)
    offload(model, device), model(x), weight(resident).fill_(1)
    slow, own, seen = Slow(), weight(model), note_mirrored(it.up for it in model.layers)
    slow.start(lambda: list(slow.fill(own)))
    with model.layers[1].register_forward_pre_hook(lambda *_: slow.finish()):
        assert torch.equal(model(x), resident(x))
    model(x)
    assert seen == [True, False, True, True, True, True]


def test_an_operation_that_never_ends_is_refused_and_nothing_is_lost(device, monkeypatch):
    model, resident, x = twins(lambda: Stack(3), device)
    offload(model, device), weight(resident).fill_(1), monkeypatch.setattr(watch, "_AT_LENGTH", 0.2)
    slow, own = Slow(), weight(model)
    with model.layers[1].register_forward_hook(lambda *_: slow.start(lambda: list(slow.fill(own)))):
        with pytest.raises(RuntimeError, match=r"threads \['slow'\]"):
            model(x)
    slow.finish()
    assert torch.equal(model(x), resident(x)) and not is_mirrored(own)


def test_threads_that_wait_or_have_other_tensors_keep_no_layer_at_home(device):
    model, _, x = twins(lambda: Stack(3), device)
    offload(model, device)
    slow, other, lock = Slow(), torch.ones(4), threading.Lock()

    def serve():
        with torch.no_grad(), lock:
            model(x)

    with lock, ThreadPoolExecutor(2) as pool:
        slow.has_started.set(), slow.start(lambda: (other, slow.lock.acquire()))
        pool.submit(serve), pool.submit(time.sleep, 0.3)
        seen, _names = note_mirrored(it.up for it in model.layers), list(model.parameters())
        with torch.enable_grad():
            model(x).sum().backward()
        lock.release(), pool.shutdown(), lock.acquire(), slow.finish()
    assert seen == [True] * 6


@needs_monitoring
@FORMS
def test_a_thread_that_goes_from_one_write_straight_to_the_next(device, options):
    model, _, x = twins(lambda: Stack(3, 512), device)
    offload(model, device, **options)
    view, x, calls = weight(model).detach() if options else weight(model), x.new_ones(512), []
    view.zero_(), model(x), model(x)

    @torch.no_grad()
    def count(total=0):
        while len(calls) < 40:
            view.add_(1)
            total += 1
        return total

    total = ThreadPoolExecutor(1).submit(count)
    while len(calls) < 40:
        calls.append(model(x))
    assert total.result() > 0 and bool((view == total.result()).all())


def operands_of(statement, **variables):
    """Those of a thread that has stopped at `stop`."""
    lock, source = threading.Lock(), "def work(w, other):\n    " + statement.replace("\n", "\n    ")
    lock.acquire()
    exec(source, scope := variables | {"torch": torch, "stop": lock.acquire})
    (thread := threading.Thread(target=scope["work"], args=(scope["w"], scope["other"]))).start()
    seen = None
    while seen != (seen := ((frame := threads.others()[thread.ident]).f_code, frame.f_lasti)):
        time.sleep(0.05)
    found = operands.of(frame)
    lock.release(), thread.join()
    return {"w" if it is scope["w"] else "other" if it is scope["other"] else "unknown" for it in found}


@pytest.mark.parametrize(
    "statement, expected",
    [
        ("w, stop()", {"w"}),
        ("(\nw,\nother or 0,\nstop())", {"w", "other"}),
        ("w, [it for it in range(2)], stop()", {"w", "unknown"}),
        ("model.layers[1].up.weight.data, stop()", {"w"}),
        ("box.by_name['w'], stop()", {"w"}),
        ("box.pairs, stop()", {"w", "other"}),
        ("model, stop()", {"unknown"}),
        ("box.get().add_, stop()", {"unknown"}),
        ("torch.add, box.get(), stop()", {"unknown"}),
        ("w.sum()\nstop()", set()),
        ("x = w\nother, stop()", {"other"}),
        ("box.get(), stop()", set()),
        ("model.training, stop()", set()),
    ],
)
def test_what_a_statement_may_have_been_given(statement, expected):
    w, other = weight(model := Stack(2)), torch.zeros(())
    box = types.SimpleNamespace(by_name={"w": w, "other": other}, pairs=[(w, other)], get=lambda: w)
    assert operands_of(statement, w=w, other=other, model=model, box=box) == expected


def test_a_collective_that_is_still_under_way_when_its_layer_starts(tmp_path):
    program = """
        import sys, torch, torch.distributed as dist
        from offloading import WIDTH, Stack, note_mirrored
        from pinpool.torch import offload

        rank, x, _ = int(sys.argv[1]), torch.ones(WIDTH), torch.set_grad_enabled(False)
        dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
        first, model = ((torch.manual_seed(seed), Stack(3))[1] for seed in (0, rank))
        meeting = dist.new_group()
        if rank:
            offload(model, "cpu")
        else:
            dist.barrier(meeting)
        works = [dist.broadcast(it, 0, async_op=True) for it in model.parameters()]
        wait = lambda *_: (rank and dist.barrier(meeting), [it.wait() for it in works], None)[2]
        with model.layers[0].register_forward_pre_hook(wait):
            assert torch.equal(model(x), first(x))
        seen = note_mirrored(it.up for it in model.layers)
        assert torch.equal(model(x), first(x)) and all(seen)
        dist.destroy_process_group()
    """
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: run(program, rank, tmp_path / "meeting", env=HERE), range(2)))


def by_context(stream, work):
    with torch.cuda.stream(stream):
        return work()


def by_its_own_guard(stream, work):
    with torch.Stream(stream.stream_id, stream.device_index, stream.device_type):
        return work()


@needs_gpu
@FORMS
@pytest.mark.parametrize("who", ["context", "guard", "thread", "older thread", "default"])
def test_a_stream_that_the_program_does_not_order_with_the_model(options, who):
    """The model's stream is slow while the other reads, and the other is slow while it writes."""
    model, resident, _ = twins(lambda: Stack(5, 1024), "cuda")
    side, main, x = torch.cuda.Stream(), torch.cuda.default_stream(), torch.rand(1024, device="cuda")
    pool, expected = ThreadPoolExecutor(1), weight(resident).clone()
    if who == "default":
        side, main = main, side
    if who == "older thread":
        pool.submit(torch.cuda.set_stream, side).result()
    offload(model, **options)
    if who == "thread":
        pool.submit(torch.cuda.set_stream, side).result()
    elsewhere = {"context": by_context, "guard": by_its_own_guard}.get(
        who, lambda _, it: pool.submit(it).result()
    )
    read = torch.no_grad()(lambda: weight(model) * 1)
    write = torch.no_grad()(lambda: (torch.cuda._sleep(200_000_000), weight(model).mul_(2), None)[2])
    # Loading a kernel or getting memory would wait for the whole GPU.
    with torch.cuda.stream(main):
        elsewhere(side, lambda: (torch.cuda._sleep(1), expected * 1, (expected * 1).mul_(2))), model(x)
        model(x), torch.cuda.synchronize(), torch.cuda._sleep(200_000_000)
        reads = []
        with model.layers[1].register_forward_hook(lambda *_: reads.append(elsewhere(side, read))):
            model(x), torch.cuda.synchronize()
        with model.layers[1].register_forward_hook(lambda *_: elsewhere(side, write)):
            model(x), torch.cuda.synchronize()
    assert torch.equal(reads[0], expected) and torch.equal(weight(model), 2 * expected)
    weight(resident).mul_(2)
    assert torch.equal(model(x), resident(x))


@needs_gpu
def test_a_write_on_another_stream_that_the_model_joins_between_layers():
    model, resident, x = twins(lambda: Stack(4), "cuda")
    offload(model), weight(resident).mul_(2), model(x), torch.cuda._sleep(1)
    by_context(side := torch.cuda.Stream(), lambda: (torch.cuda._sleep(200_000_000), weight(model).mul_(2)))
    model.layers[0].register_forward_hook(lambda *_: torch.cuda.current_stream().wait_stream(side))
    assert torch.equal(model(x), resident(x))


@needs_gpu
def test_a_copy_from_the_host_that_waits_long_for_the_gpu():
    model, _, _ = twins(lambda: Stack(3, 1024), "cuda")
    offload(model), model(x := torch.ones(1024, device="cuda"))
    pool, ones, copies = ThreadPoolExecutor(1), torch.ones(1024, 1024), []

    def start():
        torch.cuda._sleep(2_000_000_000)
        copies.append(pool.submit(torch.no_grad()(lambda: weight(model).copy_(ones)))), time.sleep(0.1)

    inside(model, 1, start), model(x), copies[0].result()
    assert bool((weight(model) == 1).all())
