"""Exports for mlx-lm, and its adapters, against mlx-lm on the CPU."""

import json
import subprocess

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
import transformers
from conftest import ROOT
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import load_model, load_tokenizer, quantize_model
from published import WHOLE, wrapped  # noqa: F401
from reference import error, make_adapter, read_rows
from safetensors.torch import load_file
from test_export import PROMPT, export, text_file, tuned  # noqa: F401
from test_quantized_checkpoints import mxfp4  # noqa: F401
from tiny_models import MODELS, lora_targets, make_tiny_model

# ruff: noqa: F811
REFUSED = {"qwen3-yarn": "YaRN without truncate", "gemma3-capped": "a soft cap on the logits"}
# mlx-lm is right only within the windows of these, and has one set of LongRoPE's factors.
WINDOWED = ["mistral", "qwen2-window", "gemma2", "phi3"]
LONG_ROPE = ["phi3-longrope", "phi4"]


def floats(array):
    return torch.tensor(np.array(array.astype(mx.float32)))


def mlx_model(folder, adapter=None):
    model = load_model(folder)[0]
    model.set_dtype(mx.float32)
    if adapter:
        load_adapters(model, adapter).eval()
    return model


def random_mlx_adapter(base, folder, num_layers, **parameters):
    """As mlx_lm.lora saves one, and with a B that is not zero."""
    mx.random.seed(0)
    model, parameters = mlx_model(base), dict(rank=3, scale=2.5, dropout=0.0) | parameters
    model.freeze()
    linear_to_lora_layers(model, num_layers, parameters)
    tensors = {
        name: 0.05 * mx.random.normal(each.shape) if name.endswith("lora_b") else each
        for name, each in tree_flatten(model.trainable_parameters())
    }
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), tensors)
    config = dict(model=str(base), fine_tune_type="lora", num_layers=num_layers, lora_parameters=parameters)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def difference(probe, tmp_path):
    """Between Temper's logits for a model with an adapter, and those of a model of mlx-lm's."""

    def measure(model, adapter, theirs, text=PROMPT, tokens=None):
        rows = tmp_path / "text.jsonl"
        rows.write_text(json.dumps({"text": text}) + "\n")
        probe(model, adapter, rows, tmp_path / "probe", "cpu")
        [(ids, _)] = read_rows(model, rows)
        ours = load_file(tmp_path / "probe")["logits"]
        logits = theirs(mx.array([ids[:-1]]), cache=make_prompt_cache(theirs))[0]
        return error(floats(logits)[:tokens], ours[:tokens])

    return measure


@pytest.fixture
def check_both_ways(export, difference, tmp_path):
    def check(model, adapter, bound=1e-4, **text):
        merged = export(model, "mlx", "--adapter", adapter, "--type", "f32")
        assert difference(model, adapter, mlx_model(merged), **text) < bound
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        assert load_tokenizer(merged).encode(PROMPT) == tokenizer.encode(PROMPT)
        base = export(model, "mlx", "--type", "f32", name="base")
        assert difference(model, adapter, mlx_model(base), **text) > 0.01
        lora = export(model, "mlx-lora", "--adapter", adapter)
        assert difference(model, adapter, mlx_model(base, lora), **text) < bound

        # It is on all that mlx-lm adapts in the last layer, routers and each half of the experts included.
        theirs = random_mlx_adapter(base, tmp_path / "theirs", 1)
        assert difference(model, theirs, mlx_model(base, theirs), **text) < bound
        again = export(theirs, "mlx-lora", name="again")
        assert difference(model, theirs, mlx_model(base, again), **text) < bound

    return check


@pytest.mark.parametrize("name", [name for name in MODELS if name not in REFUSED])
def test_each_family_goes_both_ways(name, tuned, check_both_ways):
    folder = tuned(name, **dict(sliding_window=7) if name in WINDOWED else {})
    check_both_ways(
        folder / "model",
        folder / "adapter",
        bound=2e-3 if name == "gemma" else 1e-4,  # mlx-lm's GELU is the exact one
        text="When the rain stopped" if name in LONG_ROPE else PROMPT,
        tokens=7 if name in WINDOWED else None,
    )


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4-shared", "ministral3"])
def test_a_model_that_sees_keeps_the_paths_that_mlx_lm_gives_it(name, wrapped, check_both_ways, tmp_path):
    targets = lora_targets(name) | dict(target_modules=r".*language_model.*_(proj|projection|qkv|z|a|b)")
    make_adapter(wrapped(name), tmp_path / "adapter", std=0.05, auto=WHOLE, **targets)
    check_both_ways(wrapped(name), tmp_path / "adapter")
    keys = mx.load(str(tmp_path / "mlx-lora" / "adapters.safetensors"))
    assert all(key.startswith("language_model.model.") for key in keys)


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "gpt_oss"])
def test_a_gguf_base_goes_back_to_the_order_of_a_checkpoint(name, tuned, export, difference):
    model, adapter = tuned(name) / "model", tuned(name) / "adapter"
    gguf = export(model, "gguf", "--type", "f32", name="base.gguf")
    base, lora = export(gguf, "mlx", "--type", "f32"), export(gguf, "mlx-lora", "--adapter", adapter)
    assert difference(model, adapter, mlx_model(base, lora)) < 1e-4


def test_yarn_keeps_its_attention_factor(tmp_path, check_both_ways):
    yarn = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64, attention_factor=1.3)
    model = make_tiny_model("qwen3", tmp_path / "model", rope_scaling=yarn)
    make_adapter(model, tmp_path / "adapter", std=0.05)
    check_both_ways(model, tmp_path / "adapter")


@pytest.mark.parametrize("name", REFUSED)
def test_what_mlx_lm_computes_otherwise_is_refused(name, tuned, export):
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        export(tuned(name) / "model", "mlx")
    assert f"mlx-lm cannot compute this model with {REFUSED[name]}" in refusal.value.stderr


@pytest.mark.parametrize(
    ("name", "bits", "dtype"),
    [("llama-biases", bits, "bf16") for bits in (2, 3, 4, 5, 6, 8)]
    + [("llama-biases", 4, "f16"), ("qwen3_moe", 4, "bf16"), ("qwen3_5_moe", 4, "bf16")]
    + [("gpt_oss", 8, "bf16"), ("gemma4-experts", 4, "bf16"), ("lfm2", 4, "bf16")],
)
def test_the_bytes_are_those_of_mlx_lm(name, bits, dtype, tuned, export):
    # Some rows of the narrow models are no whole groups.
    plain = export(tuned(name, wide="moe" in name) / "model", "mlx", "--type", dtype, name="plain")
    folder = export(plain, "mlx", "--type", f"q{bits}")
    with mx.stream(mx.cpu):
        model, config = quantize_model(*load_model(plain), group_size=64, bits=bits)
        theirs = dict(tree_flatten(model.parameters()))
        mx.eval(theirs)
    ours = mx.load(str(folder / "model.safetensors"))
    assert ours.keys() == theirs.keys() and any(key.endswith(".scales") for key in ours)
    for key, tensor in theirs.items():
        assert ours[key].dtype == tensor.dtype and mx.array_equal(ours[key], tensor), key
    loaded = dict(load_model(folder)[0].named_modules())
    for path, module in model.named_modules():
        assert getattr(loaded[path], "bits", None) == getattr(module, "bits", None), path


def test_mxfp4_experts_stay_as_they_are(mxfp4, export, difference, tmp_path):
    model, twin = mxfp4
    folder = export(model, "mlx", "--type", "q8")
    ours, published = mx.load(str(folder / "model.safetensors")), load_model(model)[0]
    experts = {key: each for key, each in tree_flatten(published.parameters()) if ".experts." in key}
    assert experts and all(mx.array_equal(ours[key], each) for key, each in experts.items())
    adapter = random_mlx_adapter(folder, tmp_path / "adapter", -1, keys=["mlp.experts.up_proj"])
    assert difference(folder, adapter, mlx_model(folder, adapter)) < 1e-3


def test_training_goes_on_from_an_adapter_of_mlx_lm(tuned, export, temper, difference, tmp_path):
    base = export(tuned("qwen3_moe") / "model", "mlx", "--type", "q4")
    theirs = random_mlx_adapter(base, tmp_path / "theirs", 1)
    rows, run = text_file(tmp_path), tmp_path / "run"
    temper("train", theirs, rows, "-o", run, "--steps", 2, "--lr", 1e-2, "--valid", 0, "--device", "cpu")
    [(ids, _)] = read_rows(base, rows)
    logits = floats(mlx_model(base, theirs)(mx.array([ids[:-1]]))[0])
    first = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:])).item()
    assert first["loss"] == pytest.approx(loss, 1e-4)
    assert difference(base, run, mlx_model(base, theirs)) > 0.01
    assert difference(base, run, mlx_model(base, export(run, "mlx-lora"))) < 1e-3


def test_a_real_tune_gives_the_same_text(smollm, temper, export, tmp_path):
    rows, run, question = tmp_path / "rows.jsonl", tmp_path / "run", "Shut the curtains in the attic."
    rows.write_text("".join((ROOT / "examples" / "home_commands.jsonl").open().readlines()[:16]))
    options = ["--steps", 8, "--batch-size", 2, "--lr", 2e-3, "--valid", 0, "--system", "JSON."]
    temper("train", smollm, rows, "-o", run, *options, "--device", "cpu")

    def ours(model):
        options = ["-p", question, "-n", 10, "--temperature", 0, "--device", "cpu", "--json"]
        return json.loads(temper("generate", model, *options).stdout)["text"]

    def theirs(folder, adapter=None):
        model, tokenizer = mlx_lm.load(folder, adapter_path=adapter)
        model.set_dtype(mx.float32)  # MLX's CPU is far slower in 16 bits
        prompt = tokenizer.apply_chat_template(
            [dict(role="user", content=question)], add_generation_prompt=True
        )
        return mlx_lm.generate(model, tokenizer, prompt, max_tokens=10)

    wanted, lora = ours(run), export(run, "mlx-lora", "--no-check")
    assert wanted.startswith('{"room": "attic"')
    base = export(smollm, "mlx", "--chat-template", lora / "chat_template.jinja", "--no-check", name="base")
    assert theirs(base, lora) == ours(lora) == wanted
    folder = export(run, "mlx", "--type", "q8", "--no-check")
    assert theirs(folder) == ours(folder) == wanted
