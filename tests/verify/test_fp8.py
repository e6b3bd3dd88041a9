"""--precision fp8 against Transformers + PEFT, with PyTorch's float8 rounding in each frozen product."""

import json
import shutil
import subprocess
import time

import pytest
import torch
import transformers
from conftest import BUILD
from reference import Reference, make_adapter, read_rows

TRAINING = dict(steps=2, batch_size=3, lr=1e-4, warmup=1, weight_decay=0.0, max_grad_norm=1.0)
JOINED = [("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",)]


def rounded(x):
    """As docs/training.md says: each row's largest size, rounded up to a bf16, becomes 448."""
    fraction, exponent = torch.frexp(x.abs().amax(-1, keepdim=True).clamp_min(2.0**-87))
    fraction, exponent = torch.frexp(torch.ldexp(torch.ceil(256 * fraction) / 256, exponent))
    factor = torch.ldexp(torch.floor(448 * 64 / fraction.double()).float() / 64, -exponent)
    return (x * factor).to(torch.float8_e4m3fn).float() * torch.ldexp(fraction, exponent) / 448


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.weight = weight
        return rounded(x) @ rounded(weight).T

    @staticmethod
    def backward(context, grad):
        return rounded(grad) @ rounded(context.weight.T).T, None


def multiply_in_fp8(linears):
    """Projections of one input are one product, which the first of them finds."""
    weight, results = torch.cat([each.weight for each in linears]), []

    def forward(x):
        if not results:
            results.extend(Product.apply(x, weight).split([each.out_features for each in linears], -1))
        return results.pop(0).clone()

    for each in linears:
        each.forward = forward


def test_training_rounds_as_pytorch_does(temper, outside_data, tmp_path):
    model, start, data = tmp_path / "model", tmp_path / "start", tmp_path / "rows.jsonl"
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, initializer_range=0.2,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(model)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(outside_data / "stories260K" / name, model / name)
    make_adapter(model, start)
    data.write_text(
        "".join(json.dumps({"text": f"Once upon a time, {n} cats ran."}) + "\n" for n in range(6))
    )

    flags = [text for key, value in TRAINING.items() for text in ("--" + key.replace("_", "-"), value)]
    temper("train", model, data, "-o", tmp_path / "run", "--adapter", start, "--device", "cpu", "--valid", 0,
           "--no-shuffle", "--precision", "fp8", "--no-share-prefixes", *flags)  # fmt: skip
    first = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[0])

    def theirs(groups):
        reference = Reference(model, start)
        for layer in reference.model.base_model.model.model.layers:
            modules = dict(layer.self_attn.named_children()) | dict(layer.mlp.named_children())
            for names in groups:
                multiply_in_fp8([modules[name].base_layer for name in names])
        return [each[0].item() for each in reference.train(read_rows(model, data), **TRAINING)]

    ours = [first["loss"], first["grad_norm"]]
    assert ours == pytest.approx(theirs(JOINED), rel=2e-4)
    assert ours != pytest.approx(theirs([]), rel=2e-3)


def test_a_killed_run_resumes_bit_for_bit(temper, outside_data, tmp_path):
    train = ["train", outside_data / "stories260K", outside_data / "datasets" / "wikisql-valid.jsonl",
             "--steps", 60, "--batch-size", 2, "--valid", 0, "--save-every", 2,
             "--device", "cpu"]  # fmt: skip
    temper(*train, "--precision", "fp8", "-o", tmp_path / "whole")
    command = [str(each) for each in (BUILD / "temper", *train, "--precision", "fp8", "-o", tmp_path / "run")]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "run" / "checkpoints" / "last.safetensors").exists():
            time.sleep(0.001)
        process.kill()
    assert not (tmp_path / "run" / "adapter_model.safetensors").exists()
    temper(*train, "-o", tmp_path / "run", "--resume")  # the precision is the run's own
    whole, resumed = ((tmp_path / run / "adapter_model.safetensors").read_bytes() for run in ["whole", "run"])
    assert resumed == whole


def test_a_long_prompt_is_read_in_fp8(temper, outside_data):
    def answer(prompt, *options):
        command = ["generate", outside_data / "stories260K", "--raw", "-p", prompt, "-n", 40, "--seed", 1]
        return temper(*command, "--temperature", 2, "--device", "cpu", *options).stdout

    short, long = "Once upon a time", "Lily and Ben went to the park and saw a big dog. " * 8
    assert answer(short, "--precision", "fp8") == answer(short)
    assert answer(long, "--precision", "fp8") != answer(long)
