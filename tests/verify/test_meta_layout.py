"""Meta's layout, pytorch_model.bin and tokenizer.model against Transformers, sentencepiece and tiktoken."""

import json
import random
import runpy
import shutil
import unicodedata
from types import SimpleNamespace

import pytest
import sentencepiece
import torch
import transformers
from conftest import ROOT
from reference import Reference, make_adapter
from safetensors.torch import load_file

FIXTURES = ROOT / "tests" / "fixtures" / "meta_llama"
make = SimpleNamespace(**runpy.run_path(str(FIXTURES / "make.py")))

SHAPE = dict(dim=64, n_layers=2, n_heads=4, multiple_of=32, norm_eps=1e-5)
LLAMA3 = SHAPE | dict(n_kv_heads=2, vocab_size=640, ffn_dim_multiplier=1.3, rope_theta=500000.0)
# params.json, the tokenizer, and how the weights are stored
CHECKPOINTS = {
    "2": (SHAPE | dict(vocab_size=-1), "llama2", dict(vocabulary=360, shards=2, embedding_dim=1)),
    "3.1": (LLAMA3 | dict(use_scaled_rope=True), "llama3", dict(vocabulary=640, shards=2, embedding_dim=0)),
    "3 tied": (LLAMA3, "llama3", dict(vocabulary=640, shards=1, embedding_dim=0, tied=True)),
}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is the kettle on? "},
    {"role": "assistant", "content": " It is."},
    {"role": "user", "content": "And the light?"},
    {"role": "assistant", "content": "No."},
]


def encoder_of(folder):
    """What Meta's code encodes plain text with."""
    content = (folder / "tokenizer.model").read_bytes()
    if folder.name == "llama3":
        return make.tiktoken_of(content).encode_ordinary
    return sentencepiece.SentencePieceProcessor(model_proto=content).encode


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def json_lines(done):
    return [json.loads(line) for line in done.stdout.split("\n") if line]


def write_twins(generation, folder):
    """A Meta folder, and what Transformers' conversion makes of it, as sharded pytorch_model.bin files."""
    params, tokenizer, storage = CHECKPOINTS[generation]
    meta, twin = folder / "meta", folder / "twin"
    tensors = make.write_meta(meta, params, dtype=torch.bfloat16, **storage)
    rope = dict(rope_type="default", rope_theta=params.get("rope_theta", 10000.0))
    if params.get("use_scaled_rope"):
        rope |= dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
        rope |= dict(original_max_position_embeddings=8192)
    transformers.LlamaConfig(
        hidden_size=params["dim"],
        intermediate_size=make.mlp_width(params),
        num_hidden_layers=params["n_layers"],
        num_attention_heads=params["n_heads"],
        num_key_value_heads=params.get("n_kv_heads"),
        vocab_size=storage["vocabulary"],
        rms_norm_eps=params["norm_eps"],
        rope_parameters=rope,
        max_position_embeddings=131072,
        tie_word_embeddings=storage.get("tied", False),
        bos_token_id=None,
        eos_token_id=None,
    ).save_pretrained(twin)
    places = {name: f"pytorch_model-0000{1 + i % 2}-of-00002.bin" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        torch.save({name: tensors[name] for name in tensors if places[name] == shard}, twin / shard)
    (twin / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    for each in (meta, twin):
        shutil.copy(FIXTURES / tokenizer / "tokenizer.model", each)
    return meta, twin


@pytest.mark.parametrize("generation", CHECKPOINTS)
def test_logits_and_gradients_equal_the_twins(temper, probe, generation, tmp_path):
    meta, twin = write_twins(generation, tmp_path)
    data = write_rows(tmp_path / "data.jsonl", [{"text": " ".join(make.CORPUS)}])
    make_adapter(twin, tmp_path / "adapter")
    results = []
    for model in (meta, twin):
        probe(model, tmp_path / "adapter", data, model / "probe", "cpu")
        results.append(load_file(model / "probe"))
    ids = json_lines(temper("preview", meta, data, "--json"))[0]["ids"]
    wanted = Reference(twin, tmp_path / "adapter").probe([(ids, [-100, *ids[1:]])])
    assert results[0].keys() == wanted.keys()
    for name, value in wanted.items():
        assert torch.equal(results[0][name], results[1][name]), name
        assert (results[0][name] - value).norm() <= 1e-4 * value.norm(), name


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_every_command_takes_metas_layout(temper, quantize, tmp_path):
    meta, twin = write_twins("3.1", tmp_path)
    chats = write_rows(tmp_path / "chats.jsonl", [{"messages": CHAT}] * 4)
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": text} for text in make.CORPUS])
    run, device = tmp_path / "run", ["--device", "cpu", "--quantize", quantize]
    train = ["train", meta, chats, "-o", run, "--steps", 5, "--lr", 1e-2, "--valid", 0, *device]
    assert "weights are not here" not in temper(*train, "--dry-run").stderr
    # The CPU keeps the joined embeddings and head, 80 KiB each, and 216 KiB of projections unless quantised.
    kept = temper(*train).stderr.split(" of joined")[0].split("\n")[-1]
    assert kept == ("160 KiB" if quantize == "nf4" else "376 KiB")

    def loss(*args):
        return json.loads(temper("eval", *args, *device, "--json").stdout)["loss"]

    assert loss(run, chats) < loss(meta, chats) - 0.1
    assert loss(run, texts) == loss(twin, texts, "--adapter", run)
    assert len(json.loads(temper("generate", run, "-p", "Hi", "-n", 1, *device, "--json").stdout)["ids"]) == 1
    for model in (meta, meta / "params.json"):
        assert json.loads(temper("bench", "train", model, "--seq", 16, *device, "--json").stdout)[
            "tokens_per_s"
        ]


def test_chats_get_the_ids_of_metas_code(temper, tmp_path):
    data = write_rows(tmp_path / "chat.jsonl", [{"messages": CHAT}])
    system, *turns = (message["content"] for message in CHAT)

    encode = encoder_of(FIXTURES / "llama2")
    turns[0] = f"<<SYS>>\n{system}\n<</SYS>>\n\n{turns[0]}"
    wanted = []
    for question, answer in zip(turns[::2], turns[1::2], strict=True):
        wanted += [1, *encode(f"[INST] {question.strip()} [/INST] {answer.strip()} "), 2]
    (row,) = json_lines(temper("preview", FIXTURES / "llama2", data, "--json"))
    assert row["ids"] == wanted
    assert [span.strip() for span in row["trained"]] == ["It is. </s>", "No. </s>"]

    encode = encoder_of(FIXTURES / "llama3")
    wanted = [384]
    for message in CHAT:
        wanted += [
            390,
            *encode(message["role"]),
            391,
            *encode("\n\n"),
            *encode(message["content"].strip()),
            393,
        ]
    (row,) = json_lines(temper("preview", FIXTURES / "llama3", data, "--json"))
    assert row["ids"] == wanted
    assert row["trained"] == ["It is.<|eot_id|>", "No.<|eot_id|>"]


def random_strings(count):
    """Of characters that Unicode 3.2 had, and emoji: libraries' tables differ on the newest ones."""
    rng = random.Random(0)
    old = unicodedata.ucd_3_2_0
    letters = [chr(code) for code in range(0x30000) if old.category(chr(code)) not in ("Cn", "Cs")]
    common = [*" \n\t\r'.,0123456789aeſSé中Ж😀▁\x85\u00a0\u0301\u3000", "   ", "the", " The", "'LL", "<tag>"]
    pools = [letters, letters[:128], letters[:4000], common, common]
    return ["".join(rng.choice(rng.choice(pools)) for _ in range(rng.randint(1, 30))) for _ in range(count)]


@pytest.mark.parametrize("name", ["llama2", "llama3"])
@pytest.mark.parametrize("real", [False, True])
def test_ids_match_sentencepiece_and_tiktoken(temper, request, name, real):
    folder = (request.getfixturevalue("outside_data") / "tokenizers" if real else FIXTURES) / name
    encode = encoder_of(folder)
    texts = random_strings(10_000)
    wanted = [encode(text) for text in texts]
    if real:
        texts += (folder.parent / "cases.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        wanted += [list(map(int, line.split())) for line in (folder / "cases.out").read_text().splitlines()]
        assert len(texts) == len(wanted) == 10_046

    # The text after a special token is encoded as if it stood alone, so one call does for all.
    separator = "<|eot_id|>" if name == "llama3" else "</s>"
    ids = json.loads(temper("tokenize", folder, "--json", stdin=separator.join(["", *texts])).stdout)["ids"]
    assert ids[0] == (2 if name == "llama2" else 128009 if real else 393)
    ours = []
    for token in ids:
        ours.append([]) if token == ids[0] else ours[-1].append(token)
    assert [text for text, a, b in zip(texts, ours, wanted, strict=True) if a != b] == []
