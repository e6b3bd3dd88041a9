"""The `temper` command on every emulated chip."""

import json
import re
import subprocess

import pytest
from conftest import ROOT

CHIPS = ["nvidia", "apple", "gfx908", "gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1201"]
TINY = ROOT / "tests" / "fixtures" / "tiny_llama"


# The one run of the whole op table on gfx1100. Other chips have theirs in tests/emulation.
def test_doctor_passes(emulate):
    report = json.loads(emulate("gfx1100", "doctor", "--json").stdout)
    assert report["device"] != "cpu"
    assert report["failed"] == []
    assert report["passed"] > 80


def expect_training_to_follow_the_cpu(temper, emulate, tmp_path, chip, model, rows, lr, *options, env=None):
    def losses(run):
        return [
            json.loads(line)["loss"] for line in (tmp_path / run / "metrics.jsonl").read_text().splitlines()
        ]

    train = ["train", model, rows, "--steps", 5, "--batch-size", 2, "--max-length", 70, "--allow-cut-rows",
             "--lr", lr, "--valid", 0, *options]  # fmt: skip
    temper(*train, "-o", tmp_path / "cpu", "--device", "cpu")
    done = emulate(chip, *train, "-o", tmp_path / "gpu", env=env or {})
    assert "bf16" in done.stderr
    assert "self-check" not in done.stderr
    assert losses("gpu") == pytest.approx(losses("cpu"), rel=2**-7)
    assert losses("gpu")[-1] < 0.9 * losses("gpu")[0]
    assert "cannot" not in done.stderr


def test_training_with_hipblaslt_follows_the_cpu(temper, emulate, tmp_path):
    model, rows, env = TINY / "model", TINY / "rows.jsonl", {"TEMPER_EMULATED_LIBRARIES": "1"}
    expect_training_to_follow_the_cpu(temper, emulate, tmp_path, "gfx942", model, rows, 1e-2, env=env)


@pytest.mark.parametrize("chip", CHIPS)
def test_training_follows_the_cpu(temper, emulate, tmp_path, chip):
    expect_training_to_follow_the_cpu(
        temper, emulate, tmp_path, chip, TINY / "model", TINY / "rows.jsonl", 1e-2
    )


@pytest.mark.parametrize("chip", ["nvidia", "gfx942", "gfx1201"])
def test_training_in_fp8_with_dropout_follows_the_cpu(temper, emulate, outside_data, tmp_path, chip):
    model, rows = outside_data / "stories260K", outside_data / "datasets" / "wikisql-valid.jsonl"
    options = ["--precision", "fp8", "--dropout", 0.1]
    expect_training_to_follow_the_cpu(temper, emulate, tmp_path, chip, model, rows, 2e-3, *options)


@pytest.mark.parametrize("chip", ["apple", "gfx1100"])
def test_fp8_is_refused_where_a_chip_lacks_it(emulate, tmp_path, chip):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        emulate(chip, "train", TINY / "model", TINY / "rows.jsonl", "-o", tmp_path, "--precision", "fp8")
    assert re.search(r"--precision fp8 needs .*, and .+ has none", failure.value.stderr)


def test_generation_on_amd_is_the_same_with_graphs_without_them_and_when_they_fail(emulate):
    generate = ["gfx1100", "generate", TINY / "model", "-p", "Hello", "-n", 12, "--temperature", 0, "--json"]
    replayed = emulate(*generate)
    launched = emulate(*generate, env={"TEMPER_EMULATED_ROCM": "6.4", "TEMPER_EMULATED_FAILURE": "graph"})
    failed = emulate(*generate, env={"TEMPER_EMULATED_FAILURE": "graph"})
    assert ["cannot replay" in done.stderr for done in (replayed, launched, failed)] == [False, False, True]
    ids = [json.loads(done.stdout)["ids"] for done in (replayed, launched, failed)]
    assert ids[0] == ids[1] == ids[2]
    assert len(set(ids[0])) > 3


def test_training_real_weights_follows_the_cpu(temper, emulate, outside_data, tmp_path):
    model, rows = outside_data / "stories260K", outside_data / "datasets" / "wikisql-valid.jsonl"
    expect_training_to_follow_the_cpu(temper, emulate, tmp_path, "apple", model, rows, 2e-3)


def test_a_run_that_the_watchdog_ends_says_how_to_resume_and_loses_nothing(emulate, tmp_path):
    train = ["apple", "train", TINY / "model", TINY / "rows.jsonl", "--steps", 6, "--batch-size", 1,
             "--valid", 0, "--save-every", 1]  # fmt: skip
    emulate(*train, "-o", tmp_path / "whole")
    with pytest.raises(subprocess.CalledProcessError) as failure:
        emulate(*train, "-o", tmp_path / "run", env={"TEMPER_EMULATED_FAILURE": "watchdog:12"})
    assert re.search(r"turn the display off.*--resume continues from .*step [1-5]", failure.value.stderr)
    emulate(*train, "-o", tmp_path / "run", "--resume")
    whole, resumed = ((tmp_path / run / "adapter_model.safetensors").read_bytes() for run in ["whole", "run"])
    assert resumed == whole
