"""What a ctest test or a pytest file depends on: the machine, and the whole checkout but for LEFT_OUT."""

import os
import platform
import re
import shlex
import shutil
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path

from green_runs import ROOT, Check, describe

BUILD = (ROOT / "build").resolve()
VERIFY = ROOT / "tests" / "verify"

# (files, how a test would name them at run time). Such a file is an input only if it is built into the test's
# programs, if the test imports it, or if text_with_scripts() has the second pattern.
LEFT_OUT = [
    (r"docs/|[A-Z]+\.md$", r'\.md"|["/]docs\b'),
    (r"src/", r'["/]src\b'),
    (r"tests/.*_test\.cpp$|tests/verify/.*\.py$", r'_test\.cpp"|["/]verify["/]'),
    (r"python/", r'["/]python["/]'),
]
# The page is built into `temper`, but only as text that a test would have to ask the server for.
PAGE = (r"src/web/page/", r'playwright|page_url|/page\b|(?i:get)\W{1,4}/"|\+ "/"[,)]')

NOT_SOURCE = r"\.git|build.*|runs|shared|\..*_cache"
VARIABLES = r"CI$|PATH$|LD_|DYLD_|CUDA_|ROCM_|HF_|OMP|GTEST_|PYTEST_ADDOPTS|PYTHON|RC_PARAMS"


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def files_under(path: Path) -> list[Path]:
    return [file for file in [path, *path.rglob("*")] if file.is_file() and "__pycache__" not in file.parts]


@cache
def checkout() -> list[Path]:
    parts = [part for part in ROOT.iterdir() if not re.fullmatch(NOT_SOURCE, part.name)]
    return [file for part in parts for file in files_under(part)]


def why_inputs_are_unknown() -> str | None:
    for name in os.environ:  # which may name any program or folder
        if name.startswith("TEMPER_") and name not in ("TEMPER_OUTSIDE_DATA", "TEMPER_RUN_ALL"):
            return f"{name} is set"
    if not (BUILD / "build.ninja").exists():
        return "the build is not Ninja's"
    if not shutil.which("dpkg-query") and not shutil.which("brew"):
        return "neither dpkg nor Homebrew lists the system's packages"
    return None


@cache
def machine() -> str:
    """The processor, the installed software, the outside data and the environment."""
    facts = [repr(platform.uname()._replace(node=""))]
    if (processor := Path("/proc/cpuinfo")).exists():
        facts += sorted(set(re.findall(r"^(?:model name|flags|Features).*", processor.read_text(), re.M)))
    facts += [
        output_of(*(["dpkg-query", "-W"] if shutil.which("dpkg-query") else ["brew", "ls", "--versions"]))
    ]
    facts += sorted(f"{each.name} {each.version}" for each in metadata.distributions())
    # The links to tools, whose targets differ for each installation, and the headers of NVIDIA's toolkit.
    links = [link for link in [*BUILD.glob("*"), *BUILD.glob("compilers/*")] if link.is_symlink()]
    facts += sorted(str(link.resolve()) for link in links)
    facts += describe(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")).glob("include/*version.h"))
    data = Path(os.environ.get("TEMPER_OUTSIDE_DATA", ROOT.parent / "shared" / "data"))
    facts += [line.replace(str(data), "") for line in describe(files_under(data))]
    facts += sorted(f"{name}={value}" for name, value in os.environ.items() if re.match(VARIABLES, name))
    return "\n".join(facts)


@cache
def build_graph(*targets: str) -> tuple[frozenset[Path], str]:
    """The files that Ninja's targets are made from, with the headers that they include, and the commands."""
    if not targets:
        return frozenset(), ""
    ninja = ["ninja", "-C", str(BUILD), "-t"]
    inputs = shlex.split(output_of(*ninja, "inputs", *targets))
    objects = [name for name in inputs if name.endswith((".o", ".gch"))]
    headers = re.findall(r"^    (.+)", output_of(*ninja, "deps", *objects), re.M)
    files = frozenset((BUILD / name).resolve() for name in {*inputs, *headers})
    return files.intersection(checkout()), output_of(*ninja, "commands", *targets)


def text_with_scripts(own: set[Path]) -> str:
    """A test's text, and that of the project's scripts that it names: they read files on its behalf."""
    text = "".join(file.read_text() for file in own)
    scripts = {file for file in checkout() if file.suffix in (".py", ".sh") and file.parent != VERIFY}
    while named := {file for file in scripts if f'{file.name}"' in text}:
        scripts -= named
        text += "".join(file.read_text() for file in named)
    return text


def check_of(name: str, own: set[Path], targets: list[str], command: str = "") -> Check:
    """`own` is the test's code, and `targets` are the programs and libraries that it runs."""
    built, commands = build_graph(*targets)
    text = text_with_scripts(own)
    if not built:  # so nothing shows what the test reads
        return Check(name, checkout(), f"{command} {machine()}")
    unnamed = [files for files, mention in LEFT_OUT if not re.search(mention, text)]
    names_page = re.search(PAGE[1], text)

    def matters(file: Path) -> bool:
        path = file.relative_to(ROOT).as_posix()
        if re.match(PAGE[0], path):
            return bool(names_page)
        return file in own or file in built or not any(re.match(files, path) for files in unnamed)

    return Check(name, filter(matters, checkout()), "\n".join([command, commands, machine()]))


def ctest_check(name: str, command: list[str], properties: str) -> Check:
    paths = [Path(word).resolve() for word in command if word.startswith("/")]
    built = [path.relative_to(BUILD) for path in paths if path.is_relative_to(BUILD)]
    programs = [str(path) for path in built if path.name != "emulate"]
    own = {file for file in build_graph(*programs)[0] if file.is_relative_to(ROOT / "tests")}
    emulator = ["stand_ins"] if len(programs) < len(built) else []
    return check_of(name, own, programs + emulator, f"{command} {properties}")


def pytest_check(file: Path, targets: list[str]) -> Check:
    modules = [file, VERIFY / "conftest.py"]
    for module in modules:  # which grows by the modules that these import
        names = re.findall(r"^ *(?:import|from) (\w+)", module.read_text(), re.M)
        modules += {path for name in names if (path := VERIFY / f"{name}.py").exists()} - set(modules)
    return check_of(file.name, set(modules), targets)
