"""Temper against Transformers + PEFT, from the same adapter. `pytest -s` prints the errors.

On the CPU, results agree to a relative 1e-4. On an NVIDIA GPU, Temper may be twice as far from fp32 as
PyTorch's own bf16 is.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from reference import Reference, error, make_adapter, read_rows
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
TRAINING = dict(steps=20, batch_size=3, lr=2e-4, warmup=4, weight_decay=0.01, max_grad_norm=1.0)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no NVIDIA GPU")


def first_rows(source, count, target):
    target.write_text("".join(source.read_text().splitlines(keepends=True)[:count]))
    return target


class Comparison:
    def __init__(self, temper, probe, model, data, device, folder):
        self.model, self.device, self.folder, self.run_probe = model, device, folder, probe
        self.start, self.run = folder / "start", folder / "run"
        # 32 rows leave a short step at the end of the first epoch.
        self.data = first_rows(data, 32, folder / "data.jsonl")
        self.one_step = first_rows(data, TRAINING["batch_size"], folder / "step.jsonl")
        make_adapter(model, self.start)
        flags = [text for key, value in TRAINING.items() for text in ("--" + key.replace("_", "-"), value)]
        done = temper("train", model, self.data, "-o", self.run, "--adapter", self.start, "--device", device,
                      "--valid", 0, "--no-shuffle", *flags)  # fmt: skip
        # stories260K ends its texts with BOS, and so never trained its EOS.
        assert "warning" not in done.stderr.replace('warning: the data uses "</s>"', "")

    def probe(self, adapter):
        self.run_probe(self.model, adapter, self.one_step, self.folder / "probe", self.device)
        return {name: tensor.clone() for name, tensor in load_file(self.folder / "probe").items()}

    def ours(self):
        metrics = [json.loads(line) for line in (self.run / "metrics.jsonl").read_text().splitlines()]
        return self.probe(self.start) | {
            "losses": torch.tensor([step["loss"] for step in metrics]),
            "norms": torch.tensor([step["grad_norm"] for step in metrics]),
            "tuned logits": self.probe(self.run)["logits"],
        }

    def theirs(self, dtype):
        step = read_rows(self.model, self.one_step)
        reference = Reference(self.model, self.start, self.device, dtype)
        results = reference.probe(step)
        results["losses"], results["norms"] = reference.train(read_rows(self.model, self.data), **TRAINING)
        results["tuned logits"], _ = Reference(self.model, self.run, self.device, dtype).forward(step)
        return results


def report(title, figures):
    gradients = [value for name, value in figures.items() if "lora_" in name]
    others = {name: f"{value:.2g}" for name, value in figures.items() if "lora_" not in name}
    print(f"\n{title}: {others}, worst of {len(gradients)} gradients {max(gradients):.2g}")


def test_smollm_on_the_cpu(temper, probe, smollm, tmp_path):
    comparison = Comparison(temper, probe, smollm, ROOT / "examples" / "home_commands.jsonl", "cpu", tmp_path)
    ours, theirs = comparison.ours(), comparison.theirs(torch.float32)
    assert ours.keys() == theirs.keys()
    errors = {name: error(ours[name], theirs[name]) for name in theirs}
    errors["worst step's loss"] = (ours["losses"] / theirs["losses"] - 1).abs().max().item()
    report("relative error", errors)
    assert {name: value for name, value in errors.items() if not value <= 1e-4} == {}
    assert error(ours["tuned logits"], ours["logits"]) > 0.01


def random_1b(folder, outside_data):
    config = transformers.AutoConfig.from_pretrained(outside_data / "configs" / "Llama-3.2-1B.json")
    torch.manual_seed(0)
    with torch.device("cuda"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(outside_data / "stories260K" / name, folder / name)
    return folder


@needs_gpu
@pytest.mark.parametrize("name", ["stories260K", "random-1B"])
def test_on_an_nvidia_gpu(temper, probe, outside_data, tmp_path, name):
    model = random_1b(tmp_path / name, outside_data) if name == "random-1B" else outside_data / name
    data = outside_data / "datasets" / "wikisql-valid.jsonl"
    comparison = Comparison(temper, probe, model, data, "cuda", tmp_path)
    ours, exact, rounded = (
        comparison.ours(),
        comparison.theirs(torch.float32),
        comparison.theirs(torch.bfloat16),
    )
    assert ours.keys() == exact.keys()
    our_errors = {name: error(ours[name], exact[name]) for name in exact}
    their_errors = {name: error(rounded[name], exact[name]) for name in exact}
    report(f"{name}, Temper", our_errors)
    report(f"{name}, PyTorch in bf16", their_errors)
    # One number's rounding errors can cancel by luck, so the typical error of a step's loss counts too.
    their_errors["loss"] = max(their_errors["loss"], their_errors["losses"])
    ratios = {name: our_errors[name] / their_errors[name] for name in exact}
    report(f"{name}, ratio", ratios)
    assert {name: ratio for name, ratio in ratios.items() if not ratio <= 2} == {}


@pytest.mark.parametrize(
    "settings",
    [dict(r=5, use_rslora=True), dict(target_modules=["v_proj", "up_proj"], layers_to_transform=[1, 3])],
    ids=["rslora", "some-modules"],
)
def test_other_adapters_train_and_go_back_to_peft(temper, probe, outside_data, tmp_path, settings):
    model = outside_data / "stories260K"
    data = first_rows(outside_data / "datasets" / "wikisql-valid.jsonl", 2, tmp_path / "data.jsonl")
    make_adapter(model, tmp_path / "start", **settings)
    temper(
        "train",
        model,
        data,
        "-o",
        tmp_path / "run",
        "--adapter",
        tmp_path / "start",
        "--steps",
        2,
        "--device",
        "cpu",
    )
    for adapter in (tmp_path / "start", tmp_path / "run"):
        probe(model, adapter, data, tmp_path / "probe", "cpu")
        ours, theirs = load_file(tmp_path / "probe"), Reference(model, adapter).probe(read_rows(model, data))
        assert ours.keys() == theirs.keys()
        assert all(error(ours[name], theirs[name]) <= 1e-4 for name in theirs)
