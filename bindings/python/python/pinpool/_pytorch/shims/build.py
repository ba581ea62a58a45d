"""Finding each shim for the user's PyTorch: in the wheel, else in the cache, else by compiling it."""

import contextlib
import ctypes
import functools
import logging
import os
import platform
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from . import compiler

SOURCES = Path(__file__).parent
# Only a wheel from `build-wheel` has this folder.
PREBUILT = Path(__file__).with_name("prebuilt")

# By name, each shim's library and where that came from, or why it cannot be had.
_loaded: dict[str, tuple[ctypes.CDLL, str]] = {}
_failures: dict[str, str] = {}
# None is compiled twice, even if it failed.
_compiled: set[Path] = set()


def check_pytorch() -> None:
    """Raises `RuntimeError` for a PyTorch that no part of pinpool supports."""
    version, oldest = tuple(int(part) for part in torch.__version__.split(".")[:2]), compiler.OLDEST_PYTORCH
    if version < oldest or torch.version.hip or sys.platform != "linux":
        raise RuntimeError(
            f"pinpool works with PyTorch {oldest[0]}.{oldest[1]} and later for CUDA on Linux, "
            f"and this is {torch.__version__} on {sys.platform}"
        )


def headers() -> Path:
    """A wheel has PyTorch's headers in its package, and conda has them in the environment."""
    own = Path(torch.__file__).with_name("include")
    return own if (own / "c10").is_dir() else Path(sys.base_prefix, "include")


def prepare(names: list[str]) -> None:
    """Loads these shims, and compiles together those that need it. `library` says which failed, and why."""
    if missing := [name for name in names if not _try(_load, name)]:
        logging.getLogger("pinpool").warning(
            "pinpool is compiling %s for PyTorch %s, which takes some seconds, once",
            " and ".join(f"{name}.cpp" for name in missing),
            torch.__version__,
        )
        with ThreadPoolExecutor(len(missing)) as threads:
            list(threads.map(functools.partial(_try, _compile), missing))


def library(name: str) -> ctypes.CDLL:
    """The shim of this name. Raises `RuntimeError` if it cannot be had."""
    prepare([name])
    if name not in _loaded:
        raise RuntimeError(_failures[name])
    return _loaded[name][0]


def origin(name: str) -> str:
    """Whether a shim that is loaded is "prebuilt" or "compiled here"."""
    return _loaded[name][1]


def compile_library(source: Path, out: Path, flags: Sequence[str] = ()) -> None:
    """Compiles a shared library against the installed PyTorch, or raises `RuntimeError`."""
    compiler.run(_find_compiler(), source, out, headers(), Path(torch.__file__).with_name("lib"), flags)


def _try(step: Callable[[Path], bool], name: str) -> bool:
    """Says whether there is no more to do for this shim, which is so once it has loaded or failed."""
    try:
        return name in _loaded or step(SOURCES / f"{name}.cpp")
    except (OSError, RuntimeError) as error:
        _failures[name] = str(error)
        return True


def _load(source: Path) -> bool:
    """If there is no library to load, it raises unless compiling one could work."""
    check_pytorch()
    prebuilt = PREBUILT / _file_name(source)
    for path, where in [(prebuilt, "prebuilt"), (_cached(source), "compiled here")]:
        with contextlib.suppress(OSError):
            if compiler.is_intact(path.read_bytes()):
                _loaded[source.stem] = ctypes.CDLL(str(path)), where
                return True
    _find_compiler()
    compiler.shim_flags(source, headers())
    return source in _compiled


def _file_name(source: Path, location: str = "") -> str:
    return compiler.file_name(
        source, torch.__version__, torch.version.git_version, platform.machine(), location
    )


def _cached(source: Path) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch_extensions")
    # Conda's builds do not know their commit, so their place and their full version tell them apart.
    location = f"{torch.__file__} {torch.__version__}"
    name = _file_name(source, location)
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or usual, name).absolute()


def _find_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(command[0]):
        raise RuntimeError(
            f"pinpool must compile a small shim for PyTorch {torch.__version__}, but finds no {command[0]}; "
            "install a C++ compiler, or set CXX"
        )
    return command


def _compile(source: Path) -> bool:
    path = _cached(source)
    _compiled.add(source)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Each process builds in a folder of its own, so that many ranks need no lock.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            compile_library(source, Path(folder, path.name), compiler.shim_flags(source, headers()))
            Path(folder, path.name).replace(path)
        _loaded[source.stem] = ctypes.CDLL(str(path)), "compiled here"
    except OSError as error:
        raise RuntimeError(f"pinpool cannot load or make {path}: {error}; set TORCH_EXTENSIONS_DIR") from None
    return True
