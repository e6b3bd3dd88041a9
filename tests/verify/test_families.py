"""Every model family, and every kind of adapter, against Transformers + PEFT on tiny random models.

On the CPU, results agree to a relative 2e-5: the two GELUs are only 1e-4 apart. On an NVIDIA GPU, Temper may
be twice as far from fp32 as PyTorch's own bf16 is. `pytest -s` prints the errors.
"""

import functools
import json

import pytest
import torch
import transformers
from conftest import BUILD
from reference import Reference, error, make_adapter, read_rows
from safetensors.torch import load_file
from tiny_models import MODELS, ORIGINAL_CONTEXT, lora_targets, make_tiny_model, overflow_fp16

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
on_each_device = pytest.mark.parametrize("device", DEVICES)
TEXTS = [
    "The kettle is on.",
    "When the rain stopped, they walked down to the river and counted the boats.",
    "Seven birds sang, and the cat is asleep.",
]


class RowByRow(Reference):
    """Transformers chooses LongRoPE's factors by a batch's longest row, and Temper by each row's length."""

    def forward(self, rows):
        logits, losses = zip(*(Reference.forward(self, [row]) for row in rows), strict=True)
        total = sum(loss * len(each) for each, loss in zip(logits, losses, strict=True))
        return torch.cat(logits), total / sum(map(len, logits))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "rows.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return file


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A model's folder and an adapter for it."""

    @functools.cache
    def make(name, **options):
        folder = tmp_path_factory.mktemp(name)
        make_tiny_model(name, folder / "model", **options)
        make_adapter(folder / "model", folder / "adapter", std=0.05, r=8, lora_alpha=8, **lora_targets(name))
        return folder / "model", folder / "adapter"

    return make


def expected(model, adapter, data, device="cpu", dtype=torch.float32):
    reference = RowByRow(model, adapter, device, dtype, attn_implementation="eager")
    return reference.probe(read_rows(model, data))


@pytest.fixture
def compare(probe, data, tmp_path):
    """Checks the logits, the loss and every gradient, and returns Temper's."""

    def check(model, adapter, device):
        done = probe(model, adapter, data, tmp_path / "probe", device)
        assert "self-check" not in done.stderr
        ours = {name: tensor.clone() for name, tensor in load_file(tmp_path / "probe").items()}
        exact = {name.replace("language_model.", ""): x for name, x in expected(model, adapter, data).items()}
        assert ours.keys() == exact.keys()
        errors = {name: error(ours[name], exact[name]) for name in exact}
        bound = 2e-5
        if device != "cpu":
            # In so small a model one tensor's error is much a matter of luck, so the worst sets the bound.
            rounded = expected(model, adapter, data, device, torch.bfloat16).values()
            bound = 2 * max(map(error, rounded, exact.values()))
        print(f"\nlogits {errors['logits']:.2g}, worst {max(errors.values()):.2g}, allowed {bound:.2g}")
        assert {name: value for name, value in errors.items() if not value <= bound} == {}
        return ours

    return check


@on_each_device
@pytest.mark.parametrize("name", MODELS)
def test_logits_loss_and_gradients_from_both_forms_of_config(tiny, compare, name, device):
    new, adapter = tiny(name)
    old, _ = tiny(name, version=4)
    assert "rope_parameters" in (new / "config.json").read_text()
    assert (old / "config.json").read_text() != (new / "config.json").read_text()
    assert torch.equal(compare(new, adapter, device)["logits"], compare(old, adapter, device)["logits"])


def test_the_rows_lie_on_both_sides_of_longropes_switch(tiny, data):
    lengths = [len(ids) for ids, _ in read_rows(tiny("phi4")[0], data)]
    assert min(lengths) < ORIGINAL_CONTEXT < max(lengths)


def check_generation(temper, model, adapter, device, prompt, count):
    """Each new token must be the likeliest for Transformers, which sees the whole text anew each time."""
    done = temper("generate", model, "--adapter", adapter, "--raw", "-p", prompt, "-n", count,
                  "--temperature", 0, "--device", device, "--json")  # fmt: skip
    new = json.loads(done.stdout)["ids"]
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(model)(prompt).input_ids
    reference = Reference(model, adapter, attn_implementation="eager").model
    assert len(set(new)) > 2
    with torch.no_grad():
        for i, token in enumerate(new):
            logits = reference(input_ids=torch.tensor([ids + new[:i]]), use_cache=False).logits[0, -1]
            # The logits' standard deviation is 2.
            assert logits.max() - logits[token] <= (1e-3 if device == "cpu" else 0.3), f"token {i}"
    return len(ids), len(ids) + len(new)


@on_each_device
@pytest.mark.parametrize("name", MODELS)
def test_greedy_generation(temper, tiny, name, device):
    check_generation(temper, *tiny(name), device, TEXTS[1], 12)


@on_each_device
@pytest.mark.parametrize("name", ["phi3-longrope", "mistral"])
def test_generation_that_outgrows_the_window_or_the_original_context(temper, tiny, name, device):
    first, last = check_generation(temper, *tiny(name), device, "No", 36)
    assert first < 7 and last > ORIGINAL_CONTEXT + 4


@pytest.fixture
def train(temper, data, tmp_path):
    """Trains an adapter far enough to matter, and returns its folder, settings and tensors."""

    def run(model, device, *flags):
        folder = tmp_path / "run"
        temper("train", model, data, "-o", folder, "--steps", 3, "--batch-size", 3, "--lr", 5e-3,
               "--valid", 0, "--device", device, *flags)  # fmt: skip
        settings = json.loads((folder / "adapter_config.json").read_text())
        return folder, settings, load_file(folder / "adapter_model.safetensors")

    return run


# PEFT only warns of a key that it does not find.
@pytest.mark.filterwarnings("error:.*missing adapter keys")
@on_each_device
@pytest.mark.parametrize("name", ["smollm3", "qwen2", "qwen3", "gemma2", "gemma3", "gemma3-vision", "phi4",
                                  "qwen3_moe-mixed", "granitemoe", "gpt_oss", "qwen3_5_moe", "lfm2",
                                  "gemma4-shared", "gemma4-experts"])  # fmt: skip
def test_peft_loads_what_temper_trained(tiny, train, compare, name, device):
    model, _ = tiny(name)
    adapter, _, tensors = train(model, device)
    assert all(tensor.abs().max() > 1e-3 for tensor in tensors.values())
    compare(model, adapter, device)


def adapted_modules(tensors):
    return {key.split(".")[-3] for key in tensors if ".lora_" in key}


@on_each_device
@pytest.mark.parametrize(
    ("name", "modules"),
    [("qwen2", {"k_proj", "up_proj", "down_proj"}), ("phi3", {"qkv_proj"})],
    ids=["qwen2", "phi3"],
)
def test_target_modules_and_rslora(tiny, train, compare, name, modules, device):
    model, _ = tiny(name)
    flags = ["--target-modules", ",".join(modules), "--rslora", "--rank", 5]
    adapter, settings, tensors = train(model, device, *flags)
    assert set(settings["target_modules"]) == adapted_modules(tensors) == modules
    assert settings["use_rslora"]
    compare(model, adapter, device)


@on_each_device
def test_a_regular_expression_as_target_modules(tiny, train, compare, tmp_path, device):
    model, _ = tiny("qwen3")
    pattern = r".*\.0\.self_attn\.[qv]_proj|.*\.1\.mlp\.gate_proj"
    make_adapter(model, tmp_path / "start", std=0.05, target_modules=pattern)
    assert len(compare(model, tmp_path / "start", device)) == 2 + 3 * 2
    adapter, _, tensors = train(model, device, "--adapter", tmp_path / "start")
    assert tensors.keys() == load_file(tmp_path / "start" / "adapter_model.safetensors").keys()
    compare(model, adapter, device)


@on_each_device
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3-capped"], ids=["untied", "tied", "tied-scaled"])
def test_train_embeddings(temper, tiny, train, compare, name, device):
    model, _ = tiny(name)
    adapter, settings, tensors = train(model, device, "--train-embeddings")
    assert "embed_tokens" in settings["modules_to_save"]
    before = load_file(model / "model.safetensors")["model.embed_tokens.weight"]
    assert error(tensors["base_model.model.model.embed_tokens.weight"], before) > 1e-3
    compare(model, adapter, device)
    check_generation(temper, model, adapter, device, TEXTS[0], 6)


@on_each_device
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("name", "modules"),
    [("llama", ["lm_head"]), ("qwen3", ["embed_tokens"]), ("qwen3", ["embed_tokens", "lm_head"])],
    ids=["head", "embeddings-of-a-tied-model", "both-of-a-tied-model"],
)
def test_pefts_modules_to_save(tiny, compare, tmp_path, name, modules, device):
    model, _ = tiny(name)
    make_adapter(model, tmp_path / "start", std=0.05, modules_to_save=modules)
    compare(model, tmp_path / "start", device)


@pytest.mark.parametrize("device", [*DEVICES, "gfx1030"])
def test_gemma3_beyond_fp16(tiny, data, probe, emulate, tmp_path, device):
    model, adapter = tiny("gemma3", edit=overflow_fp16)
    reference, largest = RowByRow(model, adapter, attn_implementation="eager"), {}
    layer = reference.model.base_model.model.model.layers[1]
    for module in (layer.input_layernorm, layer.self_attn.o_proj, layer.mlp.down_proj):
        module.register_forward_pre_hook(lambda module, x: largest.update({module: x[0].abs().max()}))
    wanted, _ = reference.forward(read_rows(model, data))
    assert min(largest.values()) > 65504

    if device in DEVICES:
        probe(model, adapter, data, tmp_path / "probe", device)
    else:
        done = emulate(
            device, "--exec", BUILD / "tests" / "probe", model, adapter, data, tmp_path / "probe", "rocm"
        )
        assert "self-check" not in done.stderr
    ours = load_file(tmp_path / "probe")
    assert all(tensor.isfinite().all() for tensor in ours.values())
    assert error(ours["logits"], wanted) <= (2e-5 if device == "cpu" else 0.06)
