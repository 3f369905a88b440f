import importlib
import inspect
import os
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest.mock import Mock

import numba
import numpy as np
import pytest
from numba.core import caching
from packaging.requirements import Requirement
from packaging.version import Version

import dehusk
from dehusk.kernels import compiling

CALLER = """
from dehusk.kernels.compiling import compile_kernel
from example import callee

@compile_kernel
def scale_first_value(values):
    return callee.scale_value(values[0])
"""
CALLEE = """
from dehusk.kernels.compiling import compile_kernel

@compile_kernel(inline="always")
def scale_value(value):
    return value * {}
"""
ALLOCATING = """
import numpy as np
from dehusk.kernels.compiling import compile_kernel

@compile_kernel
def count_distinct(size):
    return len(set(np.arange(size) % 3))
"""
BYTES, FLOATS = np.array([3], np.uint8), np.array([0.25])


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "example").mkdir()
    (tmp_path / "example/caller.py").write_text(CALLER)
    (tmp_path / "example/callee.py").write_text(CALLEE.format(2))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(caching.config, "CACHE_DIR", "")
    yield tmp_path / "example"
    unload_example_package()


def unload_example_package():
    compiling._hash_sources.cache_clear()
    compiling._read_module.cache_clear()
    for name in "example", "example.caller", "example.callee":
        sys.modules.pop(name, None)


def import_example_kernel():
    """Import the example kernel with no in-memory state, as a new process would."""
    unload_example_package()
    return importlib.import_module("example.caller").scale_first_value


def test_cache_stores_one_entry_per_signature(package):
    first_writer, second_writer, reader = import_example_kernel(), import_example_kernel(), import_example_kernel()
    assert (first_writer(BYTES), second_writer(FLOATS)) == (reader(BYTES), reader(FLOATS)) == (6, 0.5)
    assert len(reader.stats.cache_hits) == 2


@pytest.mark.parametrize(
    "corrupt_entry", [lambda entry, other: entry[:-9], lambda entry, other: other], ids=["truncated", "swapped"]
)
def test_cache_recompiles_corrupt_entry(package, corrupt_entry):
    kernel = import_example_kernel()
    kernel(BYTES), kernel(FLOATS)
    paths = list(package.glob("__pycache__/*.nbc"))
    contents = [path.read_bytes() for path in paths]
    for path, entry, other in zip(paths, contents, contents[::-1], strict=True):
        path.write_bytes(corrupt_entry(entry, other))
    reloaded = import_example_kernel()
    assert reloaded(FLOATS) == 0.5
    assert not reloaded.stats.cache_hits


def test_cache_detects_changed_callee_in_other_module(package):
    assert import_example_kernel()(BYTES) == 6
    (package / "callee.py").write_text(CALLEE.format(5))
    assert import_example_kernel()(BYTES) == 15


def test_kernel_runs_without_writable_cache_directory(package, monkeypatch):
    def raise_os_error(*_):
        raise OSError("read-only, or full")

    writable_at_import = import_example_kernel()
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_os_error)
    assert writable_at_import(BYTES) == import_example_kernel()(BYTES) == 6
    assert not list(package.rglob("*.nbc"))


def test_sources_avoid_numba_public_cache():
    sources = Path(dehusk.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "cache=True" in path.read_text("utf-8")] == [], "use @compile_kernel"


def test_numba_requirement_excludes_untested_minor_versions():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    [versions] = [item.specifier for item in map(Requirement, project["dependencies"]) if item.name == "numba"]
    installed = Version(numba.__version__)
    assert installed in versions
    assert f"{installed.major}.{installed.minor + 1}.0" not in versions


@pytest.mark.parametrize(
    ("method", "parameter_count"),
    [("load_overload", 3), ("_load_overload", 3), ("save_overload", 3), ("_save_overload", 3), ("_index_key", 3)],
)
def test_numba_cache_defines_expected_methods(method, parameter_count):
    assert len(inspect.signature(getattr(caching.FunctionCache, method)).parameters) == parameter_count


def test_numba_defines_overridden_attributes(package):
    """Assigning to an attribute that numba has renamed would raise nothing, so check that both exist."""
    dispatcher = numba.njit(cache=True)(import_example_kernel().py_func)
    assert isinstance(dispatcher._cache, caching.FunctionCache)
    assert isinstance(dispatcher._cache._cache_file, caching.IndexDataCacheFile)


def test_numba_routes_cache_access_through_store(package):
    kernel = import_example_kernel()
    store = kernel._cache._cache_file = Mock(wraps=kernel._cache._cache_file)
    assert kernel(BYTES) == 6
    assert [name for name, _, _ in store.method_calls] == ["load", "save"]
    signature, processor, _ = store.save.call_args.args[0]
    assert signature == (numba.typeof(BYTES),)
    assert processor == kernel.targetctx.codegen().magic_tuple()
    assert not list(package.rglob("*.nbi"))


def test_new_process_runs_cached_kernel_without_refreshing_context(package):
    """The kernel allocates and hashes, so it needs the runtime symbols that `compiling` initialises itself."""
    (package / "allocating.py").write_text(ALLOCATING)
    script = (
        "import sys; from example.allocating import count_distinct as kernel;"
        "print(kernel(7), len(kernel.stats.cache_hits), 'numba.np.linalg' in sys.modules)"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(package / "cache"), "PYTHONPATH": os.pathsep.join(sys.path)}
    outputs = [subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) for _ in range(2)]
    assert [output.split() for output in outputs] == [["3", "0", "True"], ["3", "1", "False"]]
