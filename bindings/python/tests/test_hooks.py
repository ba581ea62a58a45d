"""The functions that PyTorch's shim calls, with no PyTorch, so that they run on the stand-in driver too."""

from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_bool, c_char_p, c_int, c_size_t, c_void_p

import pytest
from conftest import DRIVER, HERE, ShutStream, needs_driver, run
from pinpool import _native

MIB = 1 << 20
pytestmark = needs_driver


class Failure(Structure):
    _fields_ = [("text", c_char_p), ("kind", c_int)]


class Hooks(Structure):
    _fields_ = [
        ("allocate", CFUNCTYPE(Failure, c_size_t, c_size_t, POINTER(c_size_t))),
        ("free", CFUNCTYPE(c_size_t, c_size_t)),
        ("record", CFUNCTYPE(c_bool, c_size_t, c_size_t, c_size_t)),
        ("empty_cache", CFUNCTYPE(Failure)),
        ("figures", c_void_p),
    ]


hooks = Hooks.from_address(_native.torch_hooks())


def allocate(size):
    block = c_size_t()
    assert hooks.allocate(size, 0, byref(block)).text is None
    return block.value


@pytest.fixture(autouse=True, scope="module")
def four_mebibytes():
    settings = _native.Settings({"limit": "4MiB", "reserve": "2MiB", "source": "shared"}, {})
    _native.configure_torch(settings, None)
    # Only the first allocation that succeeds chooses the device.
    failure = hooks.allocate(1, 99, byref(c_size_t()))
    assert (failure.kind, b"no CUDA device 99" in failure.text) == (0, True)


def test_a_recorded_block_is_not_reused_until_its_stream_has_run():
    block, stream = allocate(MIB), ShutStream()
    try:
        assert hooks.record(block + MIB - 1, 0, stream.handle)
        assert not hooks.record(id(hooks), 0, stream.handle)
        assert hooks.free(block) == MIB
        other = allocate(MIB)
    finally:
        stream.open()
    assert other != block and hooks.free(other) == MIB
    assert hooks.free(allocate(2 * MIB)) == 2 * MIB


def test_emptying_the_cache_keeps_the_reserve_and_no_more():
    for block in [allocate(2 * MIB), allocate(2 * MIB)]:
        hooks.free(block)
    assert hooks.empty_cache().text is None and _native.torch_pool().stats()["reserved"] == 2 * MIB


def test_emptying_the_cache_empties_the_pool_that_loaders_share():
    pool = _native.NativePool(_native.Settings({}, {}), None)
    _native.empty_with_torch(pool), pool.allocate(MIB, None)
    assert pool.stats()["reserved"] > 0
    assert hooks.empty_cache().text is None and pool.stats()["reserved"] == 0


def test_only_want_of_memory_is_reported_as_that():
    assert hooks.allocate(5 * MIB, 0, byref(c_size_t())).kind == 1


def test_the_default_source_pins_where_registering_is_refused():
    if not hasattr(DRIVER, "sim_control"):
        pytest.skip("it needs the stand-in driver")
    program = """
        import ctypes, torch, pinpool.torch
        from conftest import DRIVER
        from test_hooks import allocate
        DRIVER.sim_control(b"fail cuMemHostRegister_v2 801 0 99")
        pinpool.torch.install()
        gpu = torch.device("cuda", 0)
        allocate(1000), pinpool._memory.host_bytes(1000, gpu), pinpool._background._allocate(1000, 0, gpu)
        pinpool._files._pool(0, 0).allocate(1000, None)
        print(DRIVER.sim_control(b"calls cuMemAllocHost_v2"))
    """
    pytest.importorskip("torch")
    assert run(program, env=HERE) == "4"
