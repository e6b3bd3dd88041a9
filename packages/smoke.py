"""Part of check.sh, which provides the files. smoke.sh has trained `run` with the same options."""

import json
from importlib import resources
from pathlib import Path

import temper

steps: list[temper.Step] = []
rows = map(json.loads, Path("home_commands.jsonl").read_text().splitlines())
run = temper.train("model", rows, "python-run", steps=30, batch_size=4, lr=1e-2, on_step=steps.append)
assert len(steps) == 30
weights = "adapter_model.safetensors"
assert (run.path / weights).read_bytes() == Path("run", weights).read_bytes()
assert not any(b"heater" in file.read_bytes() for file in run.path.rglob("*") if file.is_file())
with temper.load(run) as model:
    assert model.generate("Turn on the lamp.", max_tokens=8, temperature=0).ids
assert (resources.files("temper") / "py.typed").is_file()
print(f"temper {temper.__version__} works in Python: loss {steps[0].loss:.2f} to {steps[-1].loss:.2f}")
