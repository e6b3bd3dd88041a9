"""The scripts behind ./run, on a small project of their own."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, tool_is_missing

FILES = {
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.22)
        project(small CXX)
        enable_testing()
        add_executable(temper src/main.cpp)
        add_custom_target(probe)
        add_custom_target(stand_ins)
        add_executable(unit_test tests/unit_test.cpp)
        target_include_directories(unit_test PRIVATE src)
        add_test(NAME unit COMMAND unit_test)
        add_test(NAME slow COMMAND unit_test)
        set_tests_properties(slow PROPERTIES LABELS verify)
    """,
    ".clang-tidy": "{Checks: '-*,modernize-use-nullptr', WarningsAsErrors: '*', HeaderFilterRegex: src}\n",
    "docs/guide.md": "",
    "src/main.cpp": "int main() {}\n",
    "src/status.h": "constexpr int kStatus = 0;\n",
    "src/web/page/main.js": "",
    "tests/unit_test.cpp": '#include "status.h"\nint main() { return kStatus; }\n',
    "tests/fixtures/rows.jsonl": "",
    "tests/verify/conftest.py": "",
    "tests/verify/helper.py": "VALUE = 1\n",
    "tests/verify/test_plain.py": "import helper\ndef test_value(): assert helper.VALUE == 1\n",
    "tests/verify/test_browser.py": "def test_url(): assert 'page_url'\n",
    "tests/verify/test_manual.py": 'def test_text(): assert "scripts/read_manual.py"\n',
    "scripts/read_manual.py": 'open("docs/guide.md")\n',
}


class Project:
    def __init__(self, folder, cache):
        self.root = folder
        self.environment = {name: value for name, value in os.environ.items() if "TEMPER_" not in name}
        self.environment |= {"XDG_CACHE_HOME": str(cache), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "CI": ""}
        for name, text in FILES.items():
            self.write(name, text)
        shutil.copytree(ROOT / "scripts", folder / "scripts", dirs_exist_ok=True)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def run(self, *command, **variables):
        options = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        return subprocess.run(command, cwd=self.root, env=self.environment | variables, **options)

    def shell(self, script, **variables):
        return self.run("bash", "-euc", f"root=$PWD; . scripts/setup.sh; {script}", **variables)

    def skipped(self, command, passes=True, **variables):
        """Builds, and runs the tests with every one counted as costly."""
        built = self.shell("[ -d build/CMakeFiles ] || cmake -B build -G Ninja; ninja -C build")
        assert built.returncode == 0, built.stdout
        code = f"import run_tests; run_tests.COSTLY_SECONDS = 0; exit(run_tests.main('{command}'))"
        done = self.run(sys.executable, "-c", code, PYTHONPATH="scripts", **variables)
        assert (done.returncode == 0) == passes, done.stdout
        return set(re.findall(r"skipping (\S+): it passed", done.stdout))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "first", tmp_path / "cache")


def test_a_ctest_runs_again_when_an_input_changes_or_it_failed(project, tmp_path):
    assert project.skipped("test") == set()
    clone = Project(tmp_path / "clone", tmp_path / "cache")
    clone.write("src/main.cpp", "int main() { return 0; }\n")
    clone.write("docs/guide.md", "More.")
    assert clone.skipped("test") == {"unit"}
    assert clone.skipped("test", TEMPER_RUN_ALL="1") == set()
    assert clone.skipped("test", TEMPER_DEVICE="cpu") == set()
    assert clone.skipped("test", CI="true") == set()
    clone.write("tests/fixtures/new.jsonl", "")
    assert clone.skipped("test") == set()
    clone.write("src/status.h", "constexpr int kStatus = 1;\n")
    for _ in range(2):
        assert clone.skipped("test", passes=False) == set()


def test_a_pytest_file_runs_again_when_an_input_changes_or_it_failed(project):
    assert project.skipped("verify") == set()
    project.write("src/web/page/main.js", "// more")
    assert project.skipped("verify") == {"slow", "test_plain.py", "test_manual.py"}
    project.write("docs/guide.md", "More.")
    assert project.skipped("verify") == {"slow", "test_plain.py", "test_browser.py"}
    project.write("src/main.cpp", "int main() { return 0; }\n")
    assert project.skipped("verify") == {"slow"}
    project.write("tests/verify/helper.py", "VALUE = 2\n")
    for _ in range(2):
        assert project.skipped("verify", passes=False) == {"slow", "test_browser.py", "test_manual.py"}


def test_clang_tidy_reads_a_unit_again_when_a_header_changes(project):
    tidy = "$(command -v clang-tidy-22 clang-tidy-19 clang-tidy | head -n 1)"
    command = f"{sys.executable} scripts/tidy.py {tidy} 1 src/main.cpp tests/unit_test.cpp"
    first = project.shell(f"cmake -B build/lint -G Ninja -DCMAKE_EXPORT_COMPILE_COMMANDS=ON; {command}")
    assert first.returncode == 0 and "skipping" not in first.stdout, first.stdout
    project.write("src/status.h", "constexpr int kStatus = 0;\nconstexpr int* kNothing = 0;\n")
    for _ in range(2):
        done = project.shell(command)
        assert done.returncode == 1 and "use nullptr" in done.stdout, done.stdout
        assert re.findall(r"skipping clang-tidy on (\S+):", done.stdout) == ["src/main.cpp"]


def test_an_upward_include_fails_the_check_of_layers(project):
    project.write("layers/CMakeLists.txt", "temper_layer(base base)\ntemper_layer(ranks ranks USES MPI)\n")
    project.write("layers/base/files.h", "")
    project.write("layers/ranks/ranks.h", '#include "base/files.h"\n')
    check = [sys.executable, "scripts/check_layers.py", "layers"]
    assert project.run(*check).returncode == 0
    project.write("layers/base/files.h", '#pragma once\n#include "ranks/ranks.h"\n')
    project.write("layers/stray/stray.h", "")
    done = project.run(*check)
    assert done.returncode == 1
    assert "base/files.h:2: ranks is not in this file's layer or below it" in done.stdout
    assert "stray.h: its folder is in no layer" in done.stdout


def test_a_tool_is_installed_once_for_all_checkouts_and_only_when_whole(project, tmp_path):
    create = 'create() { mkdir "$1"; echo created; [ "$2" = whole ]; }'
    broken = project.shell(f"{create}; provide tool 1 create broken")
    assert broken.returncode == 1 and "installing tool failed" in broken.stdout
    assert project.shell(f"{create}; provide tool 1 create whole").stdout == "created\n"
    clone = Project(tmp_path / "clone", tmp_path / "cache")
    assert clone.shell(f"{create}; provide tool 1 create whole").stdout == ""
    assert (clone.root / "build" / "tool").samefile(project.root / "build" / "tool")
    assert clone.shell(f"{create}; provide tool 2 create whole").stdout == "created\n"
    assert not (clone.root / "build" / "tool").samefile(project.root / "build" / "tool")


@pytest.mark.parametrize("step", ["prepare_browser", "prepare_llama_cpp"])
def test_a_tool_that_cannot_be_installed_stops_only_ci(project, step):
    script = f"have() {{ false; }}; install_packages() {{ false; }}; {step}"
    assert project.shell(script).returncode == 0
    assert project.shell(script, CI="true").returncode == 1


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_a_missing_tool_fails_a_test_only_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as ended:
        tool_is_missing("no such tool")
    assert ended.type is outcome
