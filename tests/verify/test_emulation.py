"""The `temper` command on every emulated chip."""

import json

import pytest

CHIPS = ["nvidia", "apple", "gfx908", "gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1201"]


# The doctor runs the whole op table. `./run test` has run it on gfx942, whose code is gfx90a's.
@pytest.mark.parametrize("chip", [chip for chip in CHIPS if chip != "gfx942"])
def test_doctor_passes(emulate, chip):
    report = json.loads(emulate(chip, "doctor", "--json").stdout)
    assert report["device"] != "cpu"
    assert report["failed"] == []
    assert report["passed"] > 80


@pytest.mark.parametrize("chip", CHIPS)
def test_training_follows_the_cpu(temper, emulate, outside_data, tmp_path, chip):
    def losses(run):
        return [
            json.loads(line)["loss"] for line in (tmp_path / run / "metrics.jsonl").read_text().splitlines()
        ]

    train = ["train", outside_data / "stories260K", outside_data / "datasets" / "wikisql-valid.jsonl",
             "--steps", 5, "--batch-size", 2, "--max-length", 70, "--allow-cut-rows", "--lr", 2e-3, "--valid", 0]  # fmt: skip
    temper(*train, "-o", tmp_path / "cpu", "--device", "cpu")
    done = emulate(chip, *train, "-o", tmp_path / "gpu")
    assert "bf16" in done.stderr
    assert "self-check" not in done.stderr
    assert losses("gpu") == pytest.approx(losses("cpu"), rel=2**-7)
    assert losses("gpu")[-1] < 0.9 * losses("gpu")[0]
