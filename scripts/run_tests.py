"""run_tests.py test|verify: runs ctest and pytest, but for the costly tests whose inputs have passed."""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from check_inputs import BUILD, VERIFY, ctest_check, output_of, pytest_check, why_inputs_are_unknown
from green_runs import ROOT, Check, say

COSTLY_SECONDS = 5.0  # a quicker test always runs

Checks = dict[str, Check | None]  # by name; None where the inputs are unknown


def ctest_checks(selection: list[str], skipping: bool) -> Checks:
    listed = json.loads(output_of("ctest", "--test-dir", BUILD, "--show-only=json-v1", *selection))["tests"]
    return {
        test["name"]: ctest_check(test["name"], test["command"], str(test["properties"]))
        if skipping
        else None
        for test in listed
    }


def pytest_checks(skipping: bool) -> Checks:
    targets = ["temper", "probe", *(["stand_ins"] if sys.platform == "linux" else [])]
    files = sorted(VERIFY.glob("test_*.py"))
    return {file.name: pytest_check(file, targets) if skipping else None for file in files}


def due(checks: Checks) -> Checks:
    if not checks:
        sys.exit("run: there are no tests")
    return {name: check for name, check in checks.items() if check is None or check.is_due()}


def build_again() -> None:
    """A source may have been edited between its compilation and the reading of the inputs."""
    subprocess.run(["cmake", "--build", BUILD], check=True, stdout=sys.stderr)


def ctest_command(checks: Checks, report: Path) -> list[str]:
    names = "|".join(map(re.escape, checks))
    options = ["--output-on-failure", "--no-tests=error", "--output-junit", str(report)]
    return ["ctest", "--test-dir", str(BUILD), *options, "-R", f"^({names})$"]


def finish(checks: Checks, name: str, passed: bool, seconds: float) -> None:
    if check := checks[name]:
        check.finish(remember=passed and seconds >= COSTLY_SECONDS)


def finish_ctest(checks: Checks, report: Path) -> None:
    for case in ElementTree.parse(report).iter("testcase"):
        finish(checks, case.attrib["name"], case.get("status") == "run", float(case.attrib["time"]))


def run_pytest(checks: Checks, report: Path) -> int:
    command = [sys.executable, "-m", "pytest", "--durations=10", f"--junit-xml={report}"]
    status = subprocess.run([*command, *(VERIFY / name for name in checks)], cwd=ROOT).returncode
    if status not in (0, 1):  # pytest did not get to its end
        return status
    milliseconds, failed = Counter[str](), set()
    for case in ElementTree.parse(report).iter("testcase"):
        name = re.findall(r"\btest_\w+", case.attrib["classname"])[0] + ".py"
        milliseconds[name] += round(1000 * float(case.attrib["time"]))
        if any(part.tag in ("failure", "error") for part in case):
            failed.add(name)
    if status == 1 and not failed:  # any file may be at fault
        failed = set(checks)
    for name, time in milliseconds.most_common():
        print(f"{time / 1000:8.1f} s  {name}", flush=True)
        finish(checks, name, name not in failed, time / 1000)
    return status


def test(folder: Path, skipping: bool) -> int:
    checks = due(ctest_checks(["-LE", "verify"], skipping))
    if not checks:
        return 0
    build_again()
    status = subprocess.run(ctest_command(checks, folder / "ctest.xml")).returncode
    finish_ctest(checks, folder / "ctest.xml")
    return status


def verify(folder: Path, skipping: bool) -> int:
    ctests, files = due(ctest_checks(["-L", "verify"], skipping)), due(pytest_checks(skipping))
    build_again()
    # pytest often leaves a core idle, which ctest's checks fill.
    command = ["nice", *ctest_command(ctests, folder / "ctest.xml")] if ctests else ["true"]
    log = BUILD / "verify.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as ctest:
        status = run_pytest(files, folder / "pytest.xml") if files else 0
        say("waiting for the vendors' compilers and the emulated chips")
    print(log.read_text(), end="")
    if ctests:
        finish_ctest(ctests, folder / "ctest.xml")
    return status or ctest.returncode


def main(command: str) -> int:
    if reason := why_inputs_are_unknown():
        say(f"no test is skipped, since {reason}")
    with tempfile.TemporaryDirectory() as folder:
        return {"test": test, "verify": verify}[command](Path(folder), reason is None)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
