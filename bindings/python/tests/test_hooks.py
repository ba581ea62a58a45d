"""The functions that PyTorch's shim calls, with no PyTorch, so that they run on the stand-in driver too."""

from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_bool, c_char_p, c_size_t, c_uint64, c_void_p

import pytest
from conftest import ShutStream, needs_driver
from pinpool import _native

MIB = 1 << 20
pytestmark = needs_driver


class Hooks(Structure):
    _fields_ = [
        ("allocate", CFUNCTYPE(c_char_p, c_size_t, c_size_t, POINTER(c_size_t))),
        ("free", CFUNCTYPE(c_size_t, c_size_t)),
        ("record", CFUNCTYPE(c_bool, c_size_t, c_size_t, c_size_t, c_uint64)),
        ("empty_cache", CFUNCTYPE(c_char_p)),
        ("figures", c_void_p),
        ("begin_capture", CFUNCTYPE(None, c_uint64)),
        ("end_capture", CFUNCTYPE(None)),
        ("release_graph", CFUNCTYPE(None, c_uint64)),
    ]


hooks = Hooks.from_address(_native.torch_hooks())


def allocate(size):
    block = c_size_t()
    if error := hooks.allocate(size, 0, byref(block)):
        raise MemoryError(error)
    return block.value


@pytest.fixture(autouse=True, scope="module")
def two_mebibytes():
    _native.configure_torch('{"limit": "2MiB", "source": "shared"}', None)


def test_a_recorded_block_is_not_reused_until_its_stream_has_run():
    block, stream = allocate(MIB), ShutStream()
    try:
        assert hooks.record(block + MIB - 1, 0, stream.handle, 0)
        assert not hooks.record(id(hooks), 0, stream.handle, 0)
        assert hooks.free(block) == MIB
        other = allocate(MIB)
    finally:
        stream.open()
    assert other != block and hooks.free(other) == MIB
    assert hooks.free(allocate(2 * MIB)) == 2 * MIB


def test_a_captured_block_is_kept_until_every_graph_of_its_pool_is_gone():
    block = allocate(2 * MIB)
    for _ in range(2):
        hooks.begin_capture(7)
        assert hooks.record(block, 0, 0, 7)
        hooks.end_capture()
    hooks.free(block)
    hooks.release_graph(8)
    for _ in range(2):
        assert hooks.empty_cache() is None
        with pytest.raises(MemoryError, match="limit 2097152"):
            allocate(1)
        hooks.release_graph(7)
    assert hooks.free(allocate(2 * MIB)) == 2 * MIB
