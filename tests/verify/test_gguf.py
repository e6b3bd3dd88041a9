"""GGUF files as models, against the `gguf` package, llama.cpp, and their twins in Hugging Face's layout."""

import ctypes
import functools
import json
import random
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import transformers
from conftest import BUILD, runner
from gguf_files import add_byte_level, add_sentencepiece, convert, dequantised_tensors, writing
from llama_cpp_tools import llama_cpp  # noqa: F401
from reference import error, make_adapter
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_models import TOKENIZERS, make_tiny_model
from transformers.convert_slow_tokenizer import TikTokenConverter

# ruff: noqa: F811
TEXT = "When the rain stopped, they walked down to the river and counted the boats. Seven birds sang."
NO_WINDOW = dict(sliding_window=None)
# With what llama.cpp takes for granted of each architecture.
MODELS = {
    "llama": {},
    "llama-biases": {},
    "llama-linear": {},
    "smollm3": dict(num_hidden_layers=5, no_rope_layer_interval=4),
    "mistral": NO_WINDOW,
    "qwen2-yarn": {},
    "qwen3": {},
    "gemma": NO_WINDOW,
    "gemma2": dict(query_pre_attn_scalar=16),
    "gemma3-capped": dict(query_pre_attn_scalar=16, num_hidden_layers=7, sliding_window_pattern=6),
    "phi3": NO_WINDOW,
    "phi4": {},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "rows.jsonl"
    file.write_text(json.dumps({"text": TEXT}) + "\n")
    return file


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A model's folder, and the same as an F32 GGUF file."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(TOKENIZERS / "smollm2")
    text = dict(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=tokenizer.eos_token_id)

    @functools.cache
    def make(name, wide=False, **overrides):
        folder = tmp_path_factory.mktemp(name) / "model"
        make_tiny_model(name, folder, wide, **MODELS[name] | text | overrides)
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(TOKENIZERS / "smollm2" / file, folder / file)
        return folder, convert(folder, folder.parent / "model.gguf")

    return make


@pytest.fixture
def step(probe, data, tmp_path):
    """The logits, loss and adapter gradients of one training step."""

    def run(model, adapter=tmp_path / "adapter"):
        probe(model, adapter, data, tmp_path / "probe", "cpu")
        return {name: tensor.clone() for name, tensor in load_file(tmp_path / "probe").items()}

    return run


def assert_alike(ours, wanted):
    assert ours.keys() == wanted.keys()
    assert max(error(ours[name], wanted[name]) for name in wanted) <= 1e-4


def ids_of(temper, model, text):
    return json.loads(temper("tokenize", model, "--json", stdin=text).stdout)["ids"]


@pytest.mark.parametrize("name", MODELS)
def test_each_family_is_its_twin_and_predicts_as_llama_cpp_does(
    temper, tiny, step, llama_cpp, tmp_path, name
):
    folder, file = tiny(name)
    make_adapter(folder, tmp_path / "adapter", std=0.05, target_modules="all-linear")
    assert_alike(step(file), step(folder))

    make_adapter(folder, tmp_path / "nothing", std=0, target_modules="all-linear")
    ours = step(file, tmp_path / "nothing")["logits"][-1].log_softmax(-1)
    with llama_cpp.serve(file) as server:
        # The server cannot send part of a character, so it must choose "a". Its report is of the raw logits.
        answer = server.complete(ids_of(temper, file, TEXT), 1, n_probs=20, logit_bias=[["a", 100]])
    theirs = {each["id"]: each["logprob"] for each in answer["completion_probabilities"][0]["top_logprobs"]}
    # The logits' standard deviation is 2, and llama.cpp's GELU is a table of f16.
    assert ours[list(theirs)].tolist() == pytest.approx(list(theirs.values()), abs=0.02)


@pytest.mark.parametrize(
    ("name", "mix", "types"),
    [
        ("llama", "Q4_K_M", {"Q4_K", "Q6_K"}),
        ("llama-biases", "Q4_0", {"Q4_0", "Q6_K"}),
        ("qwen3", "Q5_K_M", {"Q5_K", "Q6_K"}),
        ("gemma", "Q5_0", {"Q5_0", "Q6_K"}),
        ("phi4", "Q8_0", {"Q8_0"}),
        ("mistral", "F16", {"F16"}),
        ("qwen3", "BF16", {"BF16"}),
    ],
)
def test_a_step_on_a_quantised_file_is_that_on_its_values(tiny, step, llama_cpp, tmp_path, name, mix, types):
    folder, whole = tiny(name, wide=True)
    file, twin = tmp_path / "quantised.gguf", shutil.copytree(folder, tmp_path / "twin")
    llama_cpp.run("quantize", whole, file, mix, 1)
    assert {each.tensor_type.name for each in gguf.GGUFReader(file).tensors} == types | {"F32"}
    save_file(dequantised_tensors(folder, file), twin / "model.safetensors")
    make_adapter(twin, tmp_path / "adapter", std=0.05, target_modules="all-linear")
    assert_alike(step(file), step(twin))


def test_a_split_file_trains_resumes_and_notices_another_quantisation(
    temper, tiny, llama_cpp, data, tmp_path
):
    whole = tiny("llama", wide=True)[1]
    (tmp_path / "parts").mkdir()

    def publish(mix):
        llama_cpp.run("quantize", whole, tmp_path / "one.gguf", mix, 1)
        llama_cpp.run(
            "gguf-split", "--split-max-tensors", 12, tmp_path / "one.gguf", tmp_path / "parts" / "m"
        )

    def loss(model):
        return json.loads(temper("eval", model, data, "--device", "cpu", "--json").stdout)["loss"]

    publish("Q4_K_M")
    assert len(list((tmp_path / "parts").iterdir())) == 2
    train = ["train", tmp_path / "parts", data, "-o", tmp_path / "run", "--steps", 20, "--lr", 3e-3]
    train += ["--valid", 0, "--device", "cpu"]
    temper(*train)
    assert loss(tmp_path / "run") < loss(tmp_path / "parts") / 2
    assert loss(tmp_path / "parts") == loss(tmp_path / "one.gguf")
    temper(*train, "--resume")
    publish("Q8_0")
    with pytest.raises(subprocess.CalledProcessError) as failure:
        temper(*train, "--resume")
    assert "config" in failure.value.stderr


def test_a_real_model_writes_llama_cpps_text(temper, smollm, llama_cpp, tmp_path):
    file = tmp_path / "q4_k_m.gguf"
    llama_cpp.run("quantize", convert(smollm, tmp_path / "f32.gguf"), file, "Q4_K_M", 2)
    (tmp_path / "f32.gguf").unlink()
    question = "What is the capital of France?"
    done = temper("generate", file, "-p", question, "--temperature", 0, "-n", 8, "--device", "cpu", "--json")
    with llama_cpp.serve(file) as server:
        body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 8}
        theirs = server.request("/v1/chat/completions", body)["choices"][0]["message"]["content"]
    assert json.loads(done.stdout)["text"] == theirs
    assert "Paris" in theirs


def test_quantising_real_weights_errs_no_more_than_llama_cpp(smollm, llama_cpp, tmp_path):
    with safe_open(smollm / "model.safetensors", "pt") as weights:
        names = [
            f"model.layers.{part}_proj.weight" for part in ("3.mlp.down", "0.self_attn.v", "20.self_attn.q")
        ]
        matrices = {name: weights.get_tensor(name).reshape(-1, 256) for name in names}
    save_file(matrices, tmp_path / "in.safetensors")
    runner(BUILD / "tests" / "quantize_file")(tmp_path / "in.safetensors", tmp_path / "out.gguf")
    ggml = ctypes.CDLL(min((llama_cpp.programs.parent / "lib").glob("libggml-base.*")))
    tensors = gguf.GGUFReader(tmp_path / "out.gguf").tensors
    assert len(tensors) == 11 * len(names)
    for ours in tensors:
        values = matrices[ours.name.rsplit(".", 1)[0]].float().numpy()
        theirs = np.empty_like(ours.data)
        sizes = map(ctypes.c_int64, (0, *values.shape))
        ggml.ggml_quantize_chunk(int(ours.tensor_type), values.ctypes, theirs.ctypes, *sizes, None)
        errors = [
            np.square(gguf.dequantize(each, ours.tensor_type) - values).sum() for each in (ours.data, theirs)
        ]
        print(f"{ours.name}: {errors[0] / errors[1]:.3f} of llama.cpp's squared error")
        assert errors[0] <= errors[1], ours.name


def random_text(specials):
    """Of letters that every version of Unicode classes alike."""
    pieces = [
        *" \n\t\r'.,/<0123456789éÉ中ЖжΩא😀½\u00a0\u3000",
        "  ",
        "the",
        " The",
        "CAT",
        "'ll",
        "'S",
        *specials,
    ]
    return "".join(random.Random(0).choices(pieces, k=20_000))


def llama_cpp_ids(llama_cpp, file, text):
    return json.loads(
        llama_cpp.run(
            "tokenize", "-m", file, "--ids", "--no-bos", "--no-escape", "--log-disable", "--stdin", stdin=text
        ).stdout
    )


@pytest.mark.parametrize(("name", "separator"), [("llama2", "<s>"), ("llama3", "<|eot_id|>")])
def test_real_tokenizers_give_the_vectors(temper, llama_cpp, outside_data, tmp_path, name, separator):
    folder, file = outside_data / "tokenizers", tmp_path / "vocabulary.gguf"
    with writing(file) as writer:
        if name == "llama2":
            add_sentencepiece(writer, folder / name / "tokenizer.model")
        else:
            converter = TikTokenConverter(
                str(folder / name / "tokenizer.model"), extra_special_tokens=[separator]
            )
            converter.converted().save(str(tmp_path / "tokenizer.json"))
            add_byte_level(writer, tmp_path, "llama-bpe")
    texts = (folder / "cases.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    (between,) = ids_of(temper, file, separator)
    wanted = (folder / name / "cases.out").read_text().replace("\n", f" {between} ").split()
    assert ids_of(temper, file, "".join(text + separator for text in texts)) == list(map(int, wanted))
    text = random_text([separator, "\u0301"])
    assert ids_of(temper, file, text) == llama_cpp_ids(llama_cpp, file, text)


@pytest.mark.parametrize(
    "pre", ["gpt-2", "smollm", "refact", "qwen2", "qwen35", "dbrx", "lfm2", "tekken", "gpt-4o"]
)
def test_each_pre_tokenizer_splits_as_in_llama_cpp(temper, llama_cpp, outside_data, tmp_path, pre):
    file = tmp_path / "vocabulary.gguf"
    with writing(file) as writer:
        add_byte_level(writer, outside_data / "tokenizers" / "phi-2", pre)
    text = random_text(["<|endoftext|>", *(["\u0301", "\u0301."] if "qwen" in pre else [])])
    if pre in ("tekken", "gpt-4o"):  # llama.cpp knows only ASCII's capitals
        text = text.translate(dict.fromkeys(map(ord, "éÉЖжΩ"), "x"))
    assert ids_of(temper, file, text) == llama_cpp_ids(llama_cpp, file, text)


@pytest.mark.parametrize(("name", "size"), [("phi-3", 32064), ("llama2", 32000), ("phi-2", 51200)])
def test_real_tokenizers_survive_export(temper, llama_cpp, outside_data, tmp_path, name, size):
    model = make_tiny_model(
        "llama", tmp_path / "model", vocab_size=size, bos_token_id=None, eos_token_id=None
    )
    for file in model.glob("tokenizer*"):
        file.unlink()
    for file in (outside_data / "tokenizers" / name).glob("tokenizer*"):
        shutil.copy(file, model)
    temper("export", model, "-o", tmp_path / "out.gguf", "--format", "gguf", "--no-check")
    text = random_text(["<|endoftext|>", "<|end|>", "<|user|>", "<s>", "</s>"])
    if name == "phi-3":  # in llama.cpp, its special tokens swallow only ASCII's white space
        text = text.translate(dict.fromkeys([0xA0, 0x3000]))
    assert llama_cpp_ids(llama_cpp, tmp_path / "out.gguf", text) == ids_of(temper, model, text)
