"""GGUF files that Temper did not write: the `gguf` package makes them, in llama.cpp's conventions."""

import json
import math
from contextlib import contextmanager

import gguf
import numpy as np
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}  # where it is not the model_type
ADJACENT = ("llama", "smollm3")


@contextmanager
def writing(file, architecture="llama", **options):
    writer = gguf.GGUFWriter(file, architecture, **options)
    yield writer
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_byte_level(writer, folder, pre):
    """From the folder's tokenizer.json."""
    spec = json.loads((folder / "tokenizer.json").read_text())
    entries = {id: (token, gguf.TokenType.NORMAL) for token, id in spec["model"]["vocab"].items()}
    for token in spec["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        entries[token["id"]] = token["content"], kind
    tokens, types = zip(*(entries[id] for id in range(len(entries))), strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def add_sentencepiece(writer, model_file):
    model = sentencepiece.SentencePieceProcessor(str(model_file))
    tests = {"UNKNOWN": model.is_unknown, "CONTROL": model.is_control, "BYTE": model.is_byte}
    ids = range(model.vocab_size())
    writer.add_tokenizer_model("llama")
    writer.add_token_list([model.id_to_piece(id) for id in ids])
    writer.add_token_scores([model.get_score(id) for id in ids])
    kinds = (next((kind for kind, test in tests.items() if test(id)), "NORMAL") for id in ids)
    writer.add_token_types([gguf.TokenType[kind] for kind in kinds])


def add_rope(writer, config, head_size):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    kind, rotated = rope["rope_type"], int(head_size * rope.get("partial_rotary_factor", 1))
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(rotated)
    if "sliding_attention" in config.rope_parameters:
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(original := rope["original_max_position_embeddings"])
    if kind == "longrope":
        stretch = config.max_position_embeddings / original
        writer.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(stretch) / math.log(original)))
        for length in ("long", "short"):
            writer.add_tensor(f"rope_factors_{length}.weight", np.float32(rope[f"{length}_factor"]))
    if kind == "llama3":
        scaled, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS[kind](config, "cpu")
        plain = rope["rope_theta"] ** -(torch.arange(0, rotated, 2) / rotated)
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())


def add_settings(writer, config, head_size):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for key, add in [
        ("sliding_window", writer.add_sliding_window),
        ("attn_logit_softcapping", writer.add_attn_logit_softcapping),
        ("final_logit_softcapping", writer.add_final_logit_softcapping),
    ]:
        if getattr(config, key, None):
            add(getattr(config, key))
    add_rope(writer, config, head_size)


class Conventions:
    """Between a model's tensors as Hugging Face and as GGUF have them."""

    def __init__(self, folder):
        self.config = config = transformers.AutoConfig.from_pretrained(folder)
        self.head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.architecture = ARCHITECTURES.get(config.model_type, config.model_type)
        (number,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        self.names = gguf.get_tensor_name_map(number, config.num_hidden_layers)

    def name(self, name):
        return self.names.get_name(name, try_suffixes=(".weight", ".bias"))

    def values(self, name, values, to_gguf):
        if self.architecture in ADJACENT and name.split(".")[-2] in ("q_proj", "k_proj"):
            split = (2, self.head_size // 2) if to_gguf else (self.head_size // 2, 2)
            return values.reshape(-1, *split, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if self.architecture.startswith("gemma") and name.endswith("norm.weight"):
            return values + (1 if to_gguf else -1)
        return values


def convert(folder, file, kind=gguf.GGMLQuantizationType.F32):
    """A model whose tokenizer, if any, is like SmolLM's. `kind` is the type of its matrices."""
    model = Conventions(folder)
    with writing(file, model.architecture) as writer:
        add_settings(writer, model.config, model.head_size)
        if (folder / "tokenizer.json").exists():
            add_byte_level(writer, folder, "smollm")
        for name, tensor in load_file(folder / "model.safetensors").items():
            values = model.values(name, tensor.float().numpy(), to_gguf=True)
            if values.ndim == 1:
                writer.add_tensor(model.name(name), values)
            else:
                writer.add_tensor(model.name(name), gguf.quantize(values, kind), raw_dtype=kind)
    return file


def dequantised_tensors(folder, file):
    """What `file` holds for each tensor of the model in `folder`, under the latter's names."""
    model = Conventions(folder)
    stored = {
        each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(file).tensors
    }
    return {
        name: torch.tensor(model.values(name, stored[model.name(name)], to_gguf=False))
        for name in load_file(folder / "model.safetensors")
    }
