"""The origin of code and calls in programs that are compiled here, and never run."""

import shutil
import subprocess
from functools import cache

import pytest

from dehusk.core.sample import Sample
from dehusk.core.taxonomy import Concept
from dehusk.evidence.located.code_analysis import CodeAnalyzer
from dehusk.evidence.located.observe import observe
from dehusk.features.names import parse_feature
from dehusk.pe.code_origin import Origin
from dehusk.pe.image import Image
from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.spec import PeSpec
from dehusk.rules.book import load_rules
from dehusk.rules.locations import HitRole
from tests.pe.samples import read_launcher

COMPILER = "x86_64-w64-mingw32-gcc"
SOURCE = """
__declspec(dllimport) int SetThreadContext(void *, void *), IsDebuggerPresent(void);
int pthread_create(void **, void *, void *(*)(void *), void *), pthread_cancel(void *);
static void *work(void *value) { return value; }
__attribute__((noinline)) int helper(int count) {
#ifdef IN_HELPER
    count += SetThreadContext(0, 0);
#endif
    return count * 0x13572468;
}
int main(int count, char **arguments) {
#ifdef THREADS
    void *thread;
    pthread_create(&thread, 0, work, arguments);
    pthread_cancel(thread);
#endif
#ifdef IN_MAIN
    count += SetThreadContext(0, 0);
#endif
#ifdef DEBUGGER
    count += IsDebuggerPresent();
#endif
    return helper(count) + 1;
}
"""
needs_mingw = pytest.mark.skipif(not shutil.which(COMPILER), reason=f"{COMPILER} is not installed")


@pytest.fixture(scope="module")
def compile_program(tmp_path_factory):
    directory = tmp_path_factory.mktemp("programs")
    (directory / "main.c").write_text(SOURCE)

    @cache
    def compile_variant(level, *macros):
        path = directory / f"{'_'.join((level, *macros))}.exe"
        defines = [f"-D{macro}" for macro in macros]
        command = [COMPILER, f"-{level}", "-s", "-static", *defines, "main.c", "-o", path, "-lpthread"]
        subprocess.run(command, cwd=directory, check=True)
        return path

    return compile_variant


def find_import_role(data, name):
    image = Image(data)
    return CodeAnalyzer(image).find_import_usage(next(entry for entry in image.imports if entry.name == name)).role


@needs_mingw
@pytest.mark.parametrize("level", ["O0", "O2"])
class TestMingwProgram:
    def test_winpthreads_calls_belong_to_runtime(self, compile_program, level):
        data = compile_program(level, "THREADS").read_bytes()
        image = Image(data)
        analyzer = CodeAnalyzer(image)
        assert "MinGW winpthreads" in [runtime.name for runtime in analyzer.origins.runtimes]
        roles = {analyzer.find_import_usage(entry).role for entry in image.libraries[0].imports}
        assert roles == {HitRole.RUNTIME_IMPORT, HitRole.STARTUP_IMPORT}

    @pytest.mark.parametrize("macros", [("IN_MAIN",), ("IN_MAIN", "THREADS"), ("IN_HELPER", "THREADS")], ids="+".join)
    def test_program_call_takes_precedence_over_runtime_call(self, compile_program, level, macros):
        data = compile_program(level, *macros).read_bytes()
        assert find_import_role(data, "SetThreadContext") is HitRole.PROGRAM_IMPORT

    def test_small_main_is_not_start_up_helper(self, compile_program, level):
        data = compile_program(level, "DEBUGGER").read_bytes()
        assert find_import_role(data, "IsDebuggerPresent") is HitRole.PROGRAM_IMPORT

    def test_runtime_range_excludes_adjacent_program_code(self, compile_program, level):
        data = compile_program(level, "THREADS").read_bytes()
        offset = data.index((0x13572468).to_bytes(4, "little"))
        assert CodeAnalyzer(Image(data)).origins.get_code_origin(offset) is Origin.PROGRAM


@needs_mingw
@pytest.mark.parametrize(("macros", "expected"), [((), Concept.TOOLCHAIN), (("IN_HELPER",), Concept.API)])
def test_observe_classifies_import_by_its_caller(compile_program, macros, expected):
    paths = [compile_program(level, *macros, "THREADS") for level in ("O0", "O2")]
    samples = [Sample(path, path.name) for path in paths]
    observed = observe([parse_feature("imp_setthreadcontext")], samples, rules=load_rules(), workers=1)
    assert observed.judgements["imp_setthreadcontext"].concept is expected


@pytest.mark.parametrize("name", ["t32.exe", "t64.exe", "t64-arm.exe"])
def test_static_runtime_range_does_not_follow_call_to_main(name):
    image = Image(read_launcher(name))
    analyzer = CodeAnalyzer(image)
    [entry] = [entry for entry in image.imports if entry.name == "CreateProcessW"]
    program_stop = max(analyzer.call_graph.list_call_sites(entry))
    offsets = range(image.entry_section.offset, program_stop, 16)
    assert Origin.RUNTIME not in {analyzer.origins.get_code_origin(offset) for offset in offsets}
    assert find_import_role(image.data, "HeapReAlloc") in (HitRole.RUNTIME_IMPORT, HitRole.STARTUP_IMPORT)


def test_uncalled_import_of_linked_runtime_belongs_to_runtime():
    names = ["AddVectoredExceptionHandler", "SetThreadContext", "OpenProcess"]
    data = build_pe(PeSpec(imports={"kernel32.dll": names}, uncalled=names, linker=(3, 0)))  # Go's linker version
    assert find_import_role(data, "SetThreadContext") is HitRole.RUNTIME_IMPORT
    assert find_import_role(data, "OpenProcess") is HitRole.UNCALLED_IMPORT


def test_windows_function_from_interpreter_library_is_not_runtime_import():
    required = ["PyCapsule_GetPointer", "PyFrame_New", "PyImport_ImportModuleLevelObject", "PyTraceBack_Here"]
    image = Image(build_pe(PeSpec(imports={"python311.dll": [*required, "PyErr_Clear", "GetAsyncKeyState"]})))
    origins = CodeAnalyzer(image).origins
    assert [entry.name for entry in image.imports if not origins.is_runtime_import(entry)] == ["GetAsyncKeyState"]
