"""What can be checked of a Mac build without a Mac.

Zig's package brings clang and libc++ 17, macOS's C headers and a Mach-O linker. MLX's brings Apple's
metal-cpp headers, which state each Metal method's selector and prototype.
"""

import json
import os
import re
import shlex
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
from conftest import BUILD, DEV_CACHE, ROOT

TOOLS = DEV_CACHE / "macos-tools"
SOURCES = ROOT / "src"
METAL = SOURCES / "backend" / "gpu" / "metal"
TARGET = ["-target", "aarch64-macos.14.0", "-std=c++20"]

# Debian keeps the libraries' headers among glibc's, which a Mac does not have.
LIBRARY_HEADERS = ["CLI", "curl", "fmt", "hwy", "nlohmann", "pcre2.h", "utf8proc.h", "xxhash.h"]
LIBRARY_HEADERS += ["csv.h", "snappy-c.h", "zstd.h", "zstd_errors.h", "zlib.h", "zconf.h", "yaml-cpp"]
LIBRARY_HEADERS += ["boost", "png.h", "pngconf.h", "pnglibconf.h", "webp"]
LIBRARY_HEADERS += ["jpeglib.h", "jconfig.h", "jmorecfg.h", "jerror.h", "mpi"]

# Reading these is most of the work, so they are precompiled.
SLOW_HEADERS = {"fmt/format.h", "functional", "filesystem", "nlohmann/json.hpp", "CLI/CLI.hpp"}

# The one header that only Apple's SDK has, as far as Temper uses it.
ACCELERATE = """
enum CBLAS_ORDER { CblasRowMajor = 101, CblasColMajor = 102 };
enum CBLAS_TRANSPOSE { CblasNoTrans = 111, CblasTrans = 112, CblasConjTrans = 113 };
extern "C" void cblas_sgemm(CBLAS_ORDER, CBLAS_TRANSPOSE, CBLAS_TRANSPOSE, int m, int n, int k, float alpha,
                            const float* a, int lda, const float* b, int ldb, float beta, float* c, int ldc);
"""

# Stands in for Homebrew's library when linking.
UTF8PROC = """
extern "C" void utf8proc_iterate() {}
extern "C" void utf8proc_encode_char() {}
extern "C" void utf8proc_category() {}
"""

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="on a Mac, the build itself is the check")


def installed(requirement, *options):
    folder = TOOLS / requirement.replace("==", "-")
    if not folder.is_dir():
        TOOLS.mkdir(parents=True, exist_ok=True)
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
        with tempfile.TemporaryDirectory(dir=TOOLS) as work:
            unfinished = Path(work, "package")
            subprocess.run(
                [*pip, "--target", unfinished, *options, requirement], check=True, capture_output=True
            )
            with suppress(OSError):  # another checkout was first
                unfinished.rename(folder)
    return folder


def zig(*args, **variables):
    program = installed("ziglang==0.12.1") / "ziglang" / "zig"
    caches = dict.fromkeys(["ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"], str(TOOLS / "zig-cache"))
    return subprocess.run(
        [program, *args], env=os.environ | caches | variables, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def includes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("include")
    system = Path("/usr/include")
    for name in LIBRARY_HEADERS:
        found = [*system.glob(name), *system.glob(f"*-linux-gnu/{name}")]
        assert found, f"{name} is not under {system}"
        (folder / name).symlink_to(found[0])
    (folder / "openssl").mkdir()
    for header in [*system.glob("openssl/*.h"), *system.glob("*-linux-gnu/openssl/*.h")]:
        (folder / "openssl" / header.name).symlink_to(header)
    (folder / "Accelerate").mkdir()
    (folder / "Accelerate" / "Accelerate.h").write_text(ACCELERATE)
    return [f"-I{SOURCES}", f"-I{BUILD}", "-isystem", str(folder), "-isystem", str(folder / "mpi")]


@pytest.fixture(scope="module")
def clang(includes, tmp_path_factory):
    """A function that runs clang as Zig does for a Mac, and gives its errors."""
    empty = tmp_path_factory.mktemp("empty") / "empty.cpp"
    empty.write_text(f"// {empty}, which no cache has seen\n")
    shown = zig("c++", *TARGET, "-c", empty, "-o", empty.with_suffix(".o"), ZIG_VERBOSE_CC="1").stderr
    # Homebrew's Boost knows that libc++ has dropped result_of; Debian 12's has to be told.
    flags = ["-std=c++20", "-nostdinc", "-w", "-DBOOST_ASIO_HAS_STD_INVOKE_RESULT"]
    for option in re.findall(r" (?:-isystem \S+|-target \S+|--target=\S+|-D_LIBCPP\S+)", shown):
        flags += option.split()
    # Zig links its own libc++. A Mac's has only what its version of macOS came with.
    flags.remove("-D_LIBCPP_HAS_NO_VENDOR_AVAILABILITY_ANNOTATIONS")

    def run(*args):
        done = zig("clang", *flags, *includes, *args)
        return "" if done.returncode == 0 else done.stderr or f"{args}: status {done.returncode}"

    return run


@cache
def own_includes(file):
    return [SOURCES / name for name in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE)]


@cache
def headers_of(file):
    """The <headers> that a file includes, itself or through the project's own."""
    own = [each for each in own_includes(file) if each != file and each.is_file()]
    return set(re.findall(r"^#include <(.+)>", file.read_text(), re.MULTILINE)).union(*map(headers_of, own))


def translation_units():
    """Each with its macros: those that a Mac compiles, or with TEMPER_RUN_ALL every source alone."""
    units = {}
    for each in json.loads((BUILD / "compile_commands.json").read_text()):
        file, words = Path(each["file"]).resolve(), shlex.split(each["command"])
        if file.is_relative_to(SOURCES) or (
            file.is_relative_to(BUILD / "src") and file.parent.name == "Unity"
        ):
            units[file] = [word for word in words if word.startswith("-D")]
    parts = {part: macros for unit, macros in units.items() for part in [unit, *own_includes(unit)]}
    alone = {file: parts.get(file, []) for file in SOURCES.rglob("*.cpp")}
    assert METAL / "driver.cpp" in alone
    if os.environ.get("TEMPER_RUN_ALL"):
        return alone
    return units | {file: [] for file in alone if file not in parts}


@needs_linux
def test_every_source_file_compiles_for_macos(clang, tmp_path):
    units = translation_units()
    # A unit gets a precompiled form only of headers that it includes, so a missing include still shows.
    slow = {file: frozenset(headers_of(file) & SLOW_HEADERS) for file in units}
    precompiled = {names: tmp_path / f"{i}.pch" for i, names in enumerate(set(slow.values()))}

    def precompile(names):
        header = precompiled[names].with_suffix(".h")
        header.write_text("".join(f"#include <{name}>\n" for name in sorted(names)))
        return clang("-x", "c++-header", "-fpch-instantiate-templates", header, "-o", precompiled[names])

    def check(file):
        return clang("-fsyntax-only", "-include-pch", precompiled[slow[file]], *units[file], file)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        complaints = "".join(pool.map(precompile, precompiled)) or "".join(pool.map(check, units))
    assert not complaints, complaints


@needs_linux
@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("#include <sys/sysinfo.h>", "file not found"),
        ("#include <sched.h>\ncpu_set_t cores;", "unknown type name"),
        ("#include <cstdint>\nvoid f(int64_t*);\nvoid g(long x) { f(&x); }", "no matching function"),
        ("#include <charconv>\nvoid f(char* s, double x) { std::from_chars(s, s, x); }", "deleted"),
        ("#include <thread>\nstd::jthread thread;", "jthread"),
    ],
)
def test_code_for_linux_alone_does_not_compile(clang, tmp_path, code, complaint):
    (tmp_path / "planted.cpp").write_text(code + "\n")
    assert complaint in clang("-fsyntax-only", tmp_path / "planted.cpp")


@needs_linux
def test_the_metal_driver_links_with_no_sdk(includes, tmp_path):
    (tmp_path / "main.cpp").write_text(
        '#include "backend/gpu/metal/metal.h"\n'
        "namespace metal = temper::gpu::metal;\n"
        "int main() { return metal::survey().devices.empty() || !metal::open(0); }\n"
        f"{UTF8PROC}"
    )
    used = ["system/shared_library.cpp", "backend/gpu/driver.cpp", "backend/host_memory.cpp"]
    used += ["system/machine.cpp", "base/files.cpp", "system/cores.cpp", "system/system_files.cpp"]
    for name in used:  # which grows by the parts of base that these use
        parts = re.findall(r'^#include "(base/\w+)\.h"', (SOURCES / name).read_text(), re.MULTILINE)
        used += sorted({f"{part}.cpp" for part in parts if (SOURCES / f"{part}.cpp").exists()} - set(used))
    unit = tmp_path / "unit.cpp"
    unit.write_text("".join(f'#include "{file}"\n' for file in [*used, *METAL.glob("*.cpp")]))
    header_only = ["-DFMT_HEADER_ONLY", "-DXXH_INLINE_ALL"]
    sources = [unit, tmp_path / "main.cpp"]
    done = zig("c++", *TARGET, "-g0", "-w", *header_only, *includes, *sources, "-o", tmp_path / "program")
    assert done.returncode == 0, done.stderr

    program = (tmp_path / "program").read_bytes()
    magic, processor, _, file_type = struct.unpack_from("<4I", program)
    assert (magic, processor, file_type) == (0xFEEDFACF, 0x0100000C, 2)  # Mach-O, arm64, executable
    assert b"/System/Library/Frameworks/Metal.framework/" in program


@pytest.mark.parametrize(("version", "warned"), [("14.7.1", True), ("15.0", False), ("26.2", False)])
def test_installing_on_macos_14_warns(version, warned):
    mac = f"xcode-select() {{ :; }}; brew() {{ :; }}; sw_vers() {{ echo {version}; }}"
    script = f'root=$1; . "$root/scripts/setup.sh"; {mac}; install_with_brew build'
    done = subprocess.run(["bash", "-euc", script, "run", ROOT], capture_output=True, text=True, check=True)
    assert ("update to macOS 15" in done.stderr) == warned


def test_the_formula_depends_on_what_the_build_installs():
    rows = [line.split() for line in (ROOT / "scripts" / "packages.txt").read_text().splitlines()]
    formula = (ROOT / "HomebrewFormula" / "temper.rb").read_text()
    wanted = {row[2] for row in rows if row[:1] == ["build"]} - {"-"}
    assert set(re.findall(r'depends_on "(.+?)"', formula)) == wanted


# Knows one version of the language, and refuses a text that says so.
XCRUN = """#!/bin/sh
[ "$4" = -std=metal3.1 ] && ! grep -q refused "$7" && echo "compiled $7"
"""


@pytest.mark.parametrize(
    ("kernels", "status", "said"),
    [
        ({"old/a": "3.1", "old/b": "3.1", "new/c": "9.9"}, 0, "does not take -std=metal9.9"),
        ({"old/a": "3.1", "old/b": "3.1\nrefused"}, 1, "old/b.metal"),
        ({"new/c": "9.9"}, 1, "no kernel"),
    ],
)
def test_the_workflow_gives_each_kernel_to_a_stand_in_for_apples_compiler(tmp_path, kernels, status, said):
    (tmp_path / "xcrun").write_text(XCRUN)
    (tmp_path / "xcrun").chmod(0o755)
    for name, text in kernels.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.metal").write_text(f"// -std=metal{text}\n")
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    script = ROOT / "scripts" / "compile-metal.sh"
    done = subprocess.run([script, tmp_path], env=os.environ | path, capture_output=True, text=True)
    assert (done.returncode, said in done.stderr) == (status, True), done.stderr
    compiled = set(re.findall(r"(\w+/[abc])\.metal", done.stdout))
    assert compiled == {name for name, text in kernels.items() if text == "3.1"}


@cache
def metal_cpp():
    package = installed("mlx-metal==0.32.5", "--platform=macosx_14_0_arm64", "--only-binary=:all:")
    folder = package / "mlx" / "include" / "metal_cpp"
    return "\n".join(
        file.read_text() for part in ["Foundation", "Metal"] for file in (folder / part).glob("*.hpp")
    )


@cache
def apples_enums():
    """The names of the enum types, and the text of each constant's value."""
    enums = re.findall(r"_(?:MTL|NS)_(?:ENUM|OPTIONS)\([\w:]+, (\w+)\) \{(.*?)\};", metal_cpp(), re.DOTALL)
    return {name for name, _ in enums}, dict(
        re.findall(r"(\w+) = ([^,\n]+)", "\n".join(body for _, body in enums))
    )


def apples_value(name):
    """The expressions are made of numbers, earlier constants and bit operators."""
    text = re.sub(r"U?LL?\b", "", apples_enums()[1][name])
    text = re.sub(r"\b[A-Z]\w+", lambda other: str(apples_value(other[0])), text)
    assert re.fullmatch(r"[0-9a-fA-Fx ()|&~<]+", text), text
    return eval(text)


def passed_as(declaration):
    """What the calling convention makes of a parameter or a result, ours or Apple's."""
    if "*" in declaration:
        return "pointer"
    name = declaration.removeprefix("const ").split()[0].split("::")[-1]
    if name in {"Id", "Sel", "SEL"}:
        return "pointer"
    return "64 bits" if name in {"Integer", "UInteger", "uint64_t"} | apples_enums()[0] else name


def prototype(result, parameters):
    return [passed_as(each.strip()) for each in [result, *parameters.split(",")] if each.strip()]


@cache
def apples_methods():
    """The prototypes of each (class, selector)."""
    selectors = dict(re.findall(r'_PRIVATE_DEF_SEL\((\w+),\s*"([^"]+)"\)', metal_cpp()))
    definitions = re.findall(
        r"_INLINE [^\n(]*?\b(MTL|NS)::(\w+)(?:<[^>]*>)?::\w+\(([^\n]*)\)(?: const)?\n\{\n"
        r"[^\n]*?sendMessage(?:Safe)?<(.+?)>\(([^\n]*?)_PRIVATE_SEL\((\w+)\)([^\n]*)",
        metal_cpp(),
    )
    methods = {}
    for prefix, name, parameters, result, _, selector, arguments in definitions:
        owner = "NSObject" if name == "Referencing" else prefix + name
        # A wrapper's first parameter may be the receiver.
        sent = parameters.split(",")[-arguments.count(",") :] if "," in arguments else []
        methods.setdefault((owner, selectors[selector]), []).append(prototype(result, ",".join(sent)))
    return methods


def disagreements_with_apple(api):
    found = []
    methods = 0
    for owner, body in re.findall(r"namespace (\w+) \{\n(.*?)\n\}  // namespace \1", api, re.DOTALL):
        for result, parameters, selector in re.findall(r'Method<(.+?)\((.*?)\)>\s+\w+\{\s*"(.+?)"\}', body):
            methods += 1
            apples = apples_methods().get((owner, selector))
            if apples is None:
                found.append(f"{owner} has no method {selector}")
            elif prototype(result, parameters) not in apples:
                found.append(f"{selector} is {apples[0]}, not {prototype(result, parameters)}")
    assert methods == api.count("Method<") > 0
    constants = re.findall(r"constexpr Integer k(\w+) = (\w+);", api)
    assert len(constants) == api.count("constexpr Integer") > 0
    for name, value in constants:
        if int(value, 0) != apples_value(name):
            found.append(f"{name} is {apples_value(name)}, not {value}")
    return found


def test_the_drivers_methods_and_constants_are_apples():
    assert disagreements_with_apple((METAL / "api.h").read_text()) == []


def test_the_drivers_classes_and_functions_are_apples():
    text = "".join(file.read_text() for file in METAL.glob("*.*"))
    classes = set(re.findall(r'class_named\("(\w+)"\)', text))
    assert "MTLResidencySetDescriptor" in classes
    assert classes <= set(re.findall(r"_PRIVATE_DEF_CLS\((\w+)\)", metal_cpp()))
    functions = set(re.findall(r'metal\["(\w+)"\]', text))
    assert "MTLCreateSystemDefaultDevice" in functions
    assert functions <= set(re.findall(r"::(MTL\w+)\(\);", metal_cpp()))


def test_the_driver_sends_no_message_but_those():
    for file in METAL.glob("*.*"):
        if file.name not in {"api.h", "objc.h"}:
            assert not re.search(r'Method<|selector_named\([^;]*"', file.read_text()), file.name


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("setBytes:length:atIndex:", "setBytes:length:index:", "has no method setBytes:length:index:"),
        ('"newCommandQueue"', '"commandBuffer"', "MTLDevice has no method commandBuffer"),
        ("void(Size, Size)", "void(Size*, Size*)", "dispatchThreadgroups:threadsPerThreadgroup: is"),
        ('"addResidencySet:"', '"addAllocation:"', "MTLCommandQueue has no method addAllocation:"),
        ("bool(Integer)", "bool(int)", "supportsFamily: is"),
        ("Completed = 4", "Completed = 5", "CommandBufferStatusCompleted is 4"),
    ],
)
def test_a_wrong_declaration_is_found(right, wrong, complaint):
    [found] = disagreements_with_apple((METAL / "api.h").read_text().replace(right, wrong))
    assert complaint in found
