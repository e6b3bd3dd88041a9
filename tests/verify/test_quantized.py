"""Quantised weights and 8-bit AdamW against bitsandbytes on the CPU. `pytest -s` prints the figures."""

import json
import shutil

import bitsandbytes as bnb
import pytest
import torch
import transformers
from conftest import BUILD, ROOT, runner
from reference import IGNORED, Reference, make_adapter, read_rows
from safetensors.torch import load_file, save_file

COMMANDS = (ROOT / "examples" / "home_commands.jsonl").read_text().splitlines(keepends=True)
NF4 = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
TRAINING = dict(steps=8, batch_size=2, lr=4e-4, warmup=2, weight_decay=0.01, max_grad_norm=1.0)


def nearest_scale_codes(values):
    """bitsandbytes' PyTorch kernel, which finds the nearest entry as its GPU kernel does.

    Its C++ kernel for the CPU rounds to one of 65,536 levels first.
    """
    kernel = torch.ops.bitsandbytes.quantize_blockwise.default
    code = bnb.functional.create_dynamic_map()
    return kernel._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, values, code, 256)


def split(data, *parts):
    """Arrays of (count, dtype) that each start on a multiple of 16 bytes, as in quant/quantized.h."""
    at = 0
    for count, dtype in parts:
        yield data[at : at + count * dtype.itemsize].clone().view(dtype)
        at += -(-count * dtype.itemsize // 16) * 16


def test_codes_of_a_real_model(smollm, tmp_path):
    matrices = {
        name: tensor
        for name, tensor in load_file(smollm / "model.safetensors").items()
        if name.endswith("_proj.weight") and int(name.split(".")[2]) % 5 == 0
    }
    assert len(matrices) == 42
    save_file(matrices, tmp_path / "in")
    runner(BUILD / "tests" / "quantize_file")(tmp_path / "in", tmp_path / "out")
    ours = load_file(tmp_path / "out")
    total = same_offsets = other_codes = 0
    for name, matrix in matrices.items():
        count, blocks = matrix.numel(), matrix.numel() // 64
        codes, scale_codes, group_scales, tables = split(
            ours[name + ".nf4"],
            (count // 2, torch.uint8),
            (blocks, torch.uint8),
            (-(-blocks // 256), torch.float32),
            (273, torch.float32),
        )
        packed, state = bnb.functional.quantize_4bit(matrix, quant_type="nf4", compress_statistics=True)
        assert torch.equal(codes, packed.flatten())
        assert torch.equal(tables[:272], torch.cat([state.code, state.state2.code]))
        # PyTorch's mean depends on the order of its f32 sum, and Temper's is the exact one, rounded.
        offset = tables[272]
        assert offset.item() == pytest.approx(state.offset.item(), rel=3e-7)
        scales = bnb.functional.quantize_4bit(matrix, quant_type="nf4")[1].absmax
        nearest, largest = nearest_scale_codes(scales - offset)
        assert torch.equal(scale_codes, nearest) and torch.equal(group_scales, largest)
        total += blocks
        same_offsets += int(offset == state.offset)
        other_codes += (scale_codes != state.absmax).sum().item()

        codes, scales = split(ours[name + ".int8"], (count, torch.int8), (len(matrix), torch.float32))
        rounded, largest, _ = bnb.functional.int8_vectorwise_quant(matrix.half())
        assert torch.equal(codes, rounded.flatten()) and torch.equal(scales, largest / 127)
    print(f"\n{same_offsets} of 42 offsets are equal; {other_codes} of {total} scale codes differ")
    assert other_codes < 0.01 * total


def save_quantized(model, folder, dtype, **settings):
    config = transformers.BitsAndBytesConfig(**settings)
    transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, quantization_config=config, device_map="cpu"
    ).save_pretrained(folder)
    for file in model.glob("*token*.json"):
        shutil.copyfile(file, folder / file.name)
    return folder


def load(folder):
    # Outside training, bitsandbytes repacks the weights for a bf16 kernel on some processors.
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, device_map="cpu"
    ).train()


@torch.no_grad()
def their_loss(model, rows):
    total = targets = 0
    for ids, labels in rows:
        count = sum(label != IGNORED for label in labels)
        total += count * model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        targets += count
    return total / targets


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "held_out.jsonl"
    file.write_text("".join(COMMANDS[-6:]))
    return file


@pytest.fixture(scope="module")
def our_loss(temper, held_out):
    def measure(model, *flags):
        done = temper("eval", model, held_out, "--device", "cpu", "--json", *flags)
        return json.loads(done.stdout)["loss"]

    return measure


@pytest.fixture(scope="module")
def smollm_nf4(smollm, tmp_path_factory):
    # Saved from f32, so that bitsandbytes does not round the values that it decodes to bf16.
    return save_quantized(smollm, tmp_path_factory.mktemp("nf4"), torch.float32, **NF4)


def test_an_nf4_checkpoint(smollm, smollm_nf4, held_out, our_loss, tmp_path, monkeypatch):
    theirs = their_loss(load(smollm_nf4), read_rows(smollm, held_out))
    stored, made, original = our_loss(smollm_nf4), our_loss(smollm, "--quantize", "nf4"), our_loss(smollm)
    print(
        f"\nTransformers {theirs:.6f}, stored {stored:.6f}, --quantize nf4 {made:.6f}, 16 bits {original:.6f}"
    )
    assert stored == pytest.approx(theirs, rel=1e-4)
    assert made == pytest.approx(stored, rel=2e-3)
    assert original != pytest.approx(stored, rel=0.02)

    # What difference there is comes from the scale codes that its C++ kernel chooses.
    usual = bnb.functional.quantize_blockwise
    monkeypatch.setattr(
        bnb.functional,
        "quantize_blockwise",
        lambda values, **options: (nearest_scale_codes(values)[0], usual(values, **options)[1]),
    )
    nearest = our_loss(save_quantized(smollm, tmp_path, torch.bfloat16, **NF4))
    print(f"stored with the nearest scale codes {nearest:.6f}")
    assert made == pytest.approx(nearest, rel=1e-5)


def test_a_bf16_checkpoint_with_fp4_codes_and_some_modules_left_out(smollm, held_out, our_loss, tmp_path):
    settings = dict(bnb_4bit_quant_storage=torch.bfloat16, llm_int8_skip_modules=["lm_head", "down_proj"])
    folder = save_quantized(smollm, tmp_path, torch.bfloat16, load_in_4bit=True, **settings)
    names = load_file(folder / "model.safetensors").keys()
    assert "model.layers.0.mlp.up_proj.weight.quant_state.bitsandbytes__fp4" in names
    assert "model.layers.0.mlp.down_proj.weight.absmax" not in names
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu").train()
    theirs, stored = their_loss(model, read_rows(smollm, held_out)), our_loss(folder)
    print(f"\nTransformers in bf16 {theirs:.6f}, stored {stored:.6f}")
    assert stored == pytest.approx(theirs, rel=5e-3)


def test_an_8bit_checkpoint(smollm, held_out, our_loss, tmp_path):
    folder, rows = (
        save_quantized(smollm, tmp_path, torch.bfloat16, load_in_8bit=True),
        read_rows(smollm, held_out),
    )
    # LLM.int8 rounds the activations too, which Temper does not, so the close match is with its weights.
    rounded = their_loss(load(folder), rows)
    decoded, tensors = load(smollm), load_file(folder / "model.safetensors")
    for name in [name.removesuffix("SCB") for name in tensors if name.endswith(".SCB")]:
        values = bnb.functional.int8_vectorwise_dequant(tensors[name + "weight"], tensors[name + "SCB"])
        decoded.get_parameter(name + "weight").data = values
    theirs, stored, made = their_loss(decoded, rows), our_loss(folder), our_loss(smollm, "--quantize", "int8")
    print(
        f"\nLLM.int8 {rounded:.6f}, its weights {theirs:.6f}, stored {stored:.6f}, --quantize int8 {made:.6f}"
    )
    assert stored == pytest.approx(theirs, rel=1e-4)
    assert stored == pytest.approx(rounded, rel=0.02)
    assert made == pytest.approx(stored, rel=1e-6)
    assert our_loss(smollm) != pytest.approx(stored, rel=5e-4)


@pytest.mark.parametrize(("quantize", "optimizer"), [("nf4", "adamw"), ("none", "adamw8bit")])
def test_held_out_loss_is_pefts(
    temper, smollm, smollm_nf4, held_out, tmp_path, monkeypatch, quantize, optimizer
):
    data, start = tmp_path / "data.jsonl", tmp_path / "start"
    data.write_text("".join(COMMANDS[: TRAINING["steps"] * TRAINING["batch_size"]]))
    make_adapter(smollm, start)
    if optimizer == "adamw8bit":
        monkeypatch.setattr(torch.optim, "AdamW", bnb.optim.AdamW8bit)
    reference = Reference(smollm_nf4 if quantize == "nf4" else smollm, start)
    reference.model.train()
    before = their_loss(reference.model, read_rows(smollm, held_out))
    reference.train(read_rows(smollm, data), **TRAINING)
    after = their_loss(reference.model, read_rows(smollm, held_out))
    print(f"\nPEFT {before:.5f} -> {after:.5f}")
    assert after < 0.6 * before

    flags = [text for key, value in TRAINING.items() for text in ("--" + key.replace("_", "-"), value)]
    done = temper("train", smollm, data, "-o", tmp_path / "run", "--adapter", start, "--device", "cpu",
                  "--valid", held_out, "--no-shuffle", "--quantize", quantize, "--optimizer", optimizer,
                  "--json", *flags)  # fmt: skip
    ours = json.loads(done.stdout)
    print(f"Temper {ours['valid_loss_before']:.5f} -> {ours['valid_loss_after']:.5f}")
    assert ours["valid_loss_before"] == pytest.approx(before, rel=1e-3)
    assert ours["valid_loss_after"] == pytest.approx(after, rel=0.02)
