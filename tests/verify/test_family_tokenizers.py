"""The tokenizers of Qwen3.5, Gemma 4 and Granite, against Transformers, and as GGUF against llama.cpp."""

import json
import shutil
import unicodedata
from pathlib import Path

import gguf
import tokenizers
import transformers
from huggingface_hub import snapshot_download
from llama_cpp_tools import llama_cpp  # noqa: F401
from test_gguf import ids_of, llama_cpp_ids, random_text
from test_templates import PLAIN, TOOLS
from tiny_models import make_tiny_model

MARKS = ["हिन्दी", " ไทยน้ำ", "q\u0301", "e\u0301", ".\u0301"]


def exported(temper, tokenizer, folder):
    """A tiny model with this tokenizer, and its GGUF file's kind of tokenizer."""
    model = make_tiny_model(
        "llama", folder / "model", vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=None
    )
    for file in [*model.glob("tokenizer*"), *model.glob("*.jinja")]:
        file.unlink()
    tokenizer.save_pretrained(model)
    temper("export", model, "-o", folder / "out.gguf", "--format", "gguf", "--no-check")
    return model, folder / "out.gguf"


def stated(file, key):
    return gguf.GGUFReader(file).fields[f"tokenizer.ggml.{key}"].contents()


def learnt(kind, text, **options):
    """A tokenizer of Transformers' class, whose merges cross every border that its pattern allows."""
    backend = kind().backend_tokenizer
    backend.train_from_iterator(
        [text], tokenizers.trainers.BpeTrainer(vocab_size=1500, show_progress=False, **options)
    )
    model = json.loads(backend.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def test_qwen3_5_composes_and_counts_marks_as_letters(temper, llama_cpp, tmp_path):  # noqa: F811
    text = random_text(MARKS)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    vocabulary, merges = learnt(transformers.Qwen3_5Tokenizer, text, initial_alphabet=alphabet)
    tokenizer = transformers.Qwen3_5Tokenizer(vocab=vocabulary, merges=merges)
    wanted = tokenizer(text).input_ids
    assert wanted != transformers.Qwen2Tokenizer(vocab=vocabulary, merges=merges)(text).input_ids
    model, file = exported(temper, tokenizer, tmp_path)
    assert stated(file, "pre") == "qwen35"
    assert ids_of(temper, model, text) == wanted and ids_of(temper, file, text) == wanted
    assert llama_cpp_ids(llama_cpp, file, unicodedata.normalize("NFC", text)) == wanted


def test_gemma_4_lists_its_merges(temper, llama_cpp, tmp_path):  # noqa: F811
    text = random_text(["<|turn>", "<|channel>", "語"])
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary, merges = learnt(
        transformers.GemmaTokenizer, random_text([]).replace("\n", ""), special_tokens=special
    )
    vocabulary |= {"\n": len(vocabulary), "\n\n": len(vocabulary) + 1}
    tokenizer = transformers.GemmaTokenizer(
        vocab=vocabulary, merges=[*merges, ("\n", "\n")], extra_special_tokens=["<|turn>", "<|channel>"]
    )
    wanted = tokenizer(text, add_special_tokens=False).input_ids
    model, file = exported(temper, tokenizer, tmp_path)
    assert stated(file, "model") == "gemma4"
    assert ids_of(temper, model, text) == wanted and ids_of(temper, file, text) == wanted
    assert llama_cpp_ids(llama_cpp, file, text) == wanted
    assert (
        json.loads(llama_cpp.run("tokenize", "-m", file, "--ids", "-p", "a").stdout)[0]
        == tokenizer.bos_token_id
    )


def test_the_real_granite(temper, llama_cpp, tmp_path):  # noqa: F811
    patterns = ["tokenizer*.json", "special_tokens_map.json"]
    source = Path(snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct", allow_patterns=patterns))
    folder = tmp_path / "granite"
    folder.mkdir()
    for pattern in patterns:
        for file in source.glob(pattern):
            shutil.copy(file, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = random_text(["<|end_of_role|>", *MARKS])
    wanted = tokenizer(text).input_ids
    assert ids_of(temper, folder, text) == wanted
    assert llama_cpp_ids(llama_cpp, exported(temper, tokenizer, tmp_path)[1], text) == wanted

    for tools in (None, TOOLS):
        (tmp_path / "row.jsonl").write_text(json.dumps({"messages": PLAIN, "tools": tools}))
        row = json.loads(temper("preview", folder, tmp_path / "row.jsonl", "--json").stdout)
        assert row["ids"] == tokenizer.apply_chat_template(PLAIN, tools=tools, return_dict=False)
        assert row["trained"] == ["Yonder.<|end_of_text|>", "Verily.<|end_of_text|>"]
