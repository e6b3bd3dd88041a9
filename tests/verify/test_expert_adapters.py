"""Adapters on experts and on recurrent layers: what they cover, and the layouts that PEFT has had."""

import json
import subprocess

import peft
import pytest
import torch
from reference import error, make_adapter, read_rows
from safetensors.torch import load_file, save_file
from test_export import export, load, logits_of, our_logits, text_file, tuned  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("error:.*missing adapter keys")

ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}
EXPERTS = {"experts", "base_layer"}
DELTA_NET = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture
def train(temper, tmp_path):
    def run(model, *flags):
        temper("train", model, text_file(tmp_path), "-o", tmp_path / "run", "--steps", 2, "--warmup", 0,
               "--lr", 3e-3, "--valid", 0, "--device", "cpu", *flags)  # fmt: skip
        return tmp_path / "run"

    return run


@pytest.fixture
def check(probe, tmp_path):
    """Asserts that a model with an adapter gives the logits of `wanted`, or else those of PEFT."""

    def run(model, adapter, wanted=None):
        [(ids, _)] = read_rows(model, text_file(tmp_path))
        theirs = logits_of(wanted or peft.PeftModel.from_pretrained(load(model), adapter), ids[:-1])
        assert error(our_logits(probe, model, adapter, tmp_path), theirs) < 1e-4
        assert error(logits_of(load(model), ids[:-1]), theirs) > 0.02

    return run


def adapted_modules(adapter):
    return {key.split(".")[-3] for key in load_file(adapter / "adapter_model.safetensors")}


def edit_settings(adapter, **changes):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def refusal_of(run, *args):
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        run(*args)
    return refusal.value.stderr


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("qwen3_moe", ATTENTION | EXPERTS),
        ("granitemoe", ATTENTION | EXPERTS),
        ("gpt_oss", ATTENTION | EXPERTS),
        ("gemma4-experts", ATTENTION | MLP | EXPERTS),
        ("gemma4-shared", ATTENTION | MLP | {"per_layer_input_gate", "per_layer_projection"}),
        ("qwen3_5_moe", ATTENTION | MLP | EXPERTS | DELTA_NET),
        ("lfm2", {"q_proj", "k_proj", "v_proj", "in_proj", "out_proj", "w1", "w2", "w3"}),
    ],
)
def test_all_linear_covers_every_projection_but_routers(name, modules, tuned, train):
    assert adapted_modules(train(tuned(name) / "model", "--target-modules", "all-linear")) == modules


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen3_moe", "gate,q_proj"),
        ("qwen3_moe", "down_proj"),
        ("qwen3_moe", "gate_proj,up_proj"),
        ("qwen3_moe-mixed", "gate_proj,up_proj,down_proj"),
        ("qwen3_moe-mixed", "q_proj,mlp.down_proj"),
        ("granitemoe", "router,gate_up_proj"),
        ("gpt_oss", "router,down_proj"),
        ("qwen3_5_moe", "gate,shared_expert_gate,down_proj"),
        ("gemma4-experts", "router.proj,gate_up_proj"),
    ],
)
def test_peft_loads_adapters_on_routers_and_on_some_of_the_experts_projections(
    name, targets, tuned, train, check
):
    model = tuned(name) / "model"
    check(model, train(model, "--target-modules", targets))


def test_an_expert_has_adjacent_rows_of_a_but_every_fifth_column_of_b(tuned, check, tmp_path):
    """With as many experts as the rank, either order of B's columns would have the same shape."""
    model, adapter = tuned("qwen3_moe") / "model", tmp_path / "adapter"
    make_adapter(model, adapter, std=0.1, r=5, lora_alpha=5, target_modules=[], target_parameters=STACKS)
    tensors, wanted = load_file(adapter / "adapter_model.safetensors"), load(model)
    for number, layer in enumerate(wanted.model.layers):
        for path, stack in [
            ("experts.base_layer", layer.mlp.experts.gate_up_proj),
            ("experts", layer.mlp.experts.down_proj),
        ]:
            a, b = (
                tensors[f"base_model.model.model.layers.{number}.mlp.{path}.lora_{each}.weight"]
                for each in "AB"
            )
            for expert, weight in enumerate(stack.data):
                weight += b[:, expert::5] @ a[5 * expert : 5 * expert + 5]
    check(model, adapter, wanted)


@pytest.mark.parametrize(
    ("targets", "rslora"),
    [
        (["q_proj", "gate", *MLP], False),
        (list(MLP), True),
        (["down_proj"], False),
        (["up_proj"], False),
        (["gate_proj"], True),
    ],
    ids=["all", "rslora", "down", "up", "gate"],
)
def test_adapters_from_transformers_4_with_a_module_for_each_expert(
    targets, rslora, tuned, check, train, export, tmp_path
):
    model, adapter = tuned("qwen3_moe") / "model", tmp_path / "adapter"
    stored, wanted, tensors = load_file(model / "model.safetensors"), {}, {}
    torch.manual_seed(0)
    for name, weight in stored.items():
        wanted[name] = weight.float()
        if name.split(".")[-2] in targets:
            a, b = 0.1 * torch.randn(4, weight.shape[1]), 0.1 * torch.randn(len(weight), 4)
            path = "base_model.model." + name.removesuffix("weight")
            tensors |= {path + "lora_A.weight": a, path + "lora_B.weight": b}
            wanted[name] += (3 if rslora else 1.5) * b @ a
    assert any(".experts.4." in key for key in tensors)
    peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, lora_alpha=6, use_rslora=rslora, target_modules=targets
    ).save_pretrained(adapter)
    edit_settings(adapter, peft_version="0.17.1")
    save_file(tensors, adapter / "adapter_model.safetensors")
    merged = export(model, "merged", "--adapter", adapter, "--type", "f32")
    ours = load_file(merged / "model.safetensors")
    assert max(error(ours[name], wanted[name]) for name in wanted) < 1e-6
    check(model, adapter, load(merged))
    check(model, train(model, "--adapter", adapter))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(peft_version="0.17.1"), "PEFT 0.17.1"),
        (dict(peft_version="0.18.0"), "PEFT 0.18.0"),
        (dict(use_dora=True), "use_dora"),
    ],
)
def test_adapters_on_experts_that_would_mean_something_else_are_refused(
    settings, message, tuned, train, tmp_path
):
    model, adapter = tuned("qwen3_moe") / "model", tmp_path / "adapter"
    make_adapter(model, adapter, target_modules=[], target_parameters=STACKS)
    edit_settings(adapter, **settings)
    assert message in refusal_of(train, model, "--adapter", adapter)


def test_dropout_goes_only_with_adapters_that_peft_would_load(tuned, train, check):
    model = tuned("qwen3_moe") / "model"
    assert "--dropout cannot go with LoRA on experts" in refusal_of(train, model, "--dropout", 0.1)
    check(model, train(model, "--dropout", 0.1, "--target-modules", "q_proj,v_proj"))


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_moe"])
def test_training_on_from_an_adapter_starts_where_it_was(name, tuned, temper, export, tmp_path):
    """Also on a GGUF file, for which gates and value heads move on the way in and out."""
    base, adapter = export(tuned(name) / "model", "gguf", "--type", "f32"), tuned(name) / "adapter"
    temper("train", base, text_file(tmp_path), "-o", tmp_path / "run", "--adapter", adapter, "--steps", 1,
           "--lr", 1e-9, "--valid", 0, "--device", "cpu")  # fmt: skip
    before, after = (load_file(each / "adapter_model.safetensors") for each in (adapter, tmp_path / "run"))
    after = {key.replace("language_model.", ""): each for key, each in after.items()}
    assert before.keys() == after.keys()
    assert max(error(after[key], before[key]) for key in before) < 1e-5
