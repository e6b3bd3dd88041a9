"""Tiny random diffusers pipelines: Z-Image, FLUX.1 dev and FLUX.1 schnell.

    python tiny_pipelines.py zimage|flux|schnell FOLDER [--dtype float32] [--head-size 64]

They have the published pipelines' structure, schedulers and kinds of tokenizer. Every parameter is random,
and a bf16 number whatever type it is saved in.
"""

import argparse
import collections
import io
import json
import tempfile
from pathlib import Path

import diffusers
import sentencepiece
import tokenizers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

PIPELINES = ["zimage", "flux", "schnell"]
TEXT_WIDTH = 48
POOLED_WIDTH = 32
CAPTIONS = [
    f"{start} a {colour} {thing} {place}"
    for start in ("a photo of", "A drawing of", "the image shows", "it's")
    for colour in ("red", "green", "blue", "yellow", "black and white")
    for thing in ("circle", "square", "triangle", "cat", "dog", "woman", "man")
    for place in ("on the left.", "on the right,", "in the middle!", "at night (35mm)", "in a café")
] + [
    "user assistant",
    "The quick brown fox jumps over the lazy dog: 0123456789?",
    "ABCDEFGHIJKLMNOPQRSTUVWXYZ",
]
# What Qwen3's template does with one user's turn.
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and enable_thinking is false %}<think>\n\n</think>\n\n"
    "{% endif %}{% endif %}"
)
# A few of SentencePiece's rules of each kind, whose whole table takes 237 kB.
NORMALISATION = {"\t": " ", "\n": " ", "\r": " ", "\xa0": " ", "\u3000": " ", "\x01": "", "\ufb01": "fi",
                 "…": "...", "\uff21": "A", "\uff21\u0301": "Á", "e\u0301": "é",
                 "\xa8": " \u0308"}  # fmt: skip
SCHEDULERS = {
    "zimage": dict(shift=3.0, use_dynamic_shifting=False),
    "flux": dict(shift=3.0, use_dynamic_shifting=True, base_shift=0.5, max_shift=1.15),
    "schnell": dict(shift=1.0, use_dynamic_shifting=False, base_shift=0.5, max_shift=1.15),
}


def learn_merges(tokenizer, suffix, count):
    """The library's trainer breaks ties differently from run to run."""
    backend = tokenizer.backend_tokenizer
    words = collections.Counter(
        (*word[:-1], word[-1] + suffix)
        for caption in CAPTIONS
        for word, _ in backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(caption))
    )

    def merged(word, pair):
        parts = []
        for part in word:
            parts[-1:] = ["".join(pair)] if (*parts[-1:], part) == pair else [*parts[-1:], part]
        return tuple(parts)

    merges = []
    for _ in range(count):
        pairs = collections.Counter()
        for word, times in words.items():
            for pair in zip(word, word[1:], strict=False):
                pairs[pair] += times
        merges.append(max(sorted(pairs), key=pairs.get))
        words = {merged(word, merges[-1]): times for word, times in words.items()}
    return merges


def numbered(tokens):
    return {token: i for i, token in enumerate(dict.fromkeys(tokens))}


def qwen_tokenizer():
    merges = learn_merges(transformers.Qwen2Tokenizer(), "", 110)
    vocab = numbered([*sorted(ByteLevel.alphabet()), *map("".join, merges), "<|endoftext|>"])
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocab, merges=merges, chat_template=CHAT_TEMPLATE)
    tokenizer.add_special_tokens(dict(eos_token="<|im_end|>", extra_special_tokens=["<|im_start|>"]))
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    return tokenizer


def clip_tokenizer():
    merges = learn_merges(transformers.CLIPTokenizer(), "</w>", 100)
    alphabet = sorted(ByteLevel.alphabet())
    ends = [letter + "</w>" for letter in alphabet]
    vocab = numbered([*alphabet, *ends, *map("".join, merges), "<|startoftext|>", "<|endoftext|>"])
    return transformers.CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=77)


def save_clip_as_published(tokenizer, folder):
    """As Transformers 4's slow tokenizer did: vocab.json and merges.txt, and no tokenizer.json."""
    (folder / "tokenizer.json").unlink(missing_ok=True)
    tokenizer.backend_tokenizer.model.save(str(folder))
    start, end = "<|startoftext|>", "<|endoftext|>"
    flags = dict(lstrip=False, rstrip=False, single_word=False, special=True)
    added = {
        tokenizer.convert_tokens_to_ids(text): dict(content=text, normalized=text == start) | flags
        for text in (start, end)
    }
    config = dict(add_prefix_space=False, added_tokens_decoder=added, bos_token=start, do_lower_case=True,
                  eos_token=end, errors="replace", model_max_length=77, pad_token=end,
                  tokenizer_class="CLIPTokenizer", unk_token=end)  # fmt: skip
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


def t5_tokenizer():
    def code_points(text):
        return " ".join(f"{ord(letter):X}" for letter in text)

    model = io.BytesIO()
    with tempfile.NamedTemporaryFile("w") as rules:
        rules.writelines(f"{code_points(old)}\t{code_points(new)}\n" for old, new in NORMALISATION.items())
        rules.flush()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CAPTIONS), model_writer=model, vocab_size=140, hard_vocab_limit=False,
            character_coverage=1.0, pad_id=0, eos_id=1, unk_id=2, bos_id=-1,
            normalization_rule_tsv=rules.name, num_threads=1, minloglevel=2,
        )  # fmt: skip
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    vocab = [(pieces.id_to_piece(i), pieces.get_score(i)) for i in range(len(pieces))]
    vocab += [(f"<extra_id_{i}>", 0.0) for i in (1, 0)]
    table = charsmap_of(model.getvalue())
    return transformers.T5Tokenizer(
        vocab=vocab, _spm_precompiled_charsmap=table, extra_ids=2, model_max_length=512
    )


def charsmap_of(model):
    """Field 2 of field 3 of a SentencePiece model, found without the protobuf package."""

    def field(message, wanted):
        stream = io.BytesIO(message)

        def varint():
            byte = stream.read(1)[0]
            return byte if byte < 128 else byte - 128 + 128 * varint()

        while True:
            number, data = varint() >> 3, stream.read(varint())
            if number == wanted:
                return data

    return field(field(model, 3), 2)


@torch.no_grad()
def randomised(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.2, generator=generator)
        elif parameter.dim() == 1:
            parameter.uniform_(0.5, 1.5, generator=generator)
        elif any(
            part in name for part in ("pad_token", "shared", "embed_tokens", "_embedding.", "attention_bias")
        ):
            parameter.normal_(generator=generator)
        else:
            # T5 does not scale its scores, and an image should seldom leave [-1, 1].
            gain = 0.4 if name.endswith(("SelfAttention.q.weight", "decoder.conv_out.weight")) else 1.0
            parameter.normal_(std=gain / parameter[0].numel() ** 0.5, generator=generator)
        parameter.copy_(parameter.bfloat16())
    return model.eval()


def tiny_vae(**overrides):
    config = dict(
        block_out_channels=(16, 32, 64, 64),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
        norm_num_groups=8,
        latent_channels=16,
        sample_size=1024,
        scaling_factor=0.3611,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )
    return randomised(diffusers.AutoencoderKL(**config | overrides), 1)


def tiny_qwen(tokenizer, **overrides):
    config = dict(
        vocab_size=len(tokenizer) + 5,
        hidden_size=TEXT_WIDTH,
        intermediate_size=80,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=40960,
        rope_theta=1e6,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    return randomised(transformers.Qwen3Model(transformers.Qwen3Config(**config | overrides)), 2)


def tiny_clip(tokenizer, **overrides):
    # The published configuration has these ids too, though they are not its tokenizer's.
    config = dict(
        vocab_size=len(tokenizer),
        hidden_size=POOLED_WIDTH,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        projection_dim=POOLED_WIDTH,
        bos_token_id=0,
        eos_token_id=2,
    )
    return randomised(transformers.CLIPTextModel(transformers.CLIPTextConfig(**config | overrides)), 3)


def tiny_t5(tokenizer, **overrides):
    config = dict(
        vocab_size=len(tokenizer) + 5,
        d_model=TEXT_WIDTH,
        d_ff=80,
        d_kv=16,
        num_heads=4,
        num_layers=2,
        feed_forward_proj="gated-gelu",
    )
    return randomised(transformers.T5EncoderModel(transformers.T5Config(**config | overrides)), 4)


def tiny_pipeline(name, head_size=32, vae=None, **overrides):
    """One of PIPELINES, in float32. `overrides` are for the transformer's settings, `vae` for the VAE's."""
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**SCHEDULERS[name])
    parts = dict(scheduler=scheduler, vae=tiny_vae(**vae or {}))
    if name == "zimage":
        config = dict(dim=3 * head_size, n_heads=3, n_kv_heads=3, n_layers=2, n_refiner_layers=2,
                      cap_feat_dim=TEXT_WIDTH, axes_dims=[head_size * n // 8 for n in (2, 3, 3)],
                      axes_lens=[1536, 512, 512])  # fmt: skip
        transformer = randomised(diffusers.ZImageTransformer2DModel(**config | overrides), 5)
        tokenizer = qwen_tokenizer()
        parts |= dict(tokenizer=tokenizer, text_encoder=tiny_qwen(tokenizer))
        return diffusers.ZImagePipeline(transformer=transformer, **parts)
    side = head_size * 7 // 32 * 2
    config = dict(
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=head_size,
        num_attention_heads=2,
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=POOLED_WIDTH,
        guidance_embeds=name == "flux",
        axes_dims_rope=(head_size - 2 * side, side, side),
    )
    transformer = randomised(diffusers.FluxTransformer2DModel(**config | overrides), 6)
    clip, t5 = clip_tokenizer(), t5_tokenizer()
    parts |= dict(tokenizer=clip, text_encoder=tiny_clip(clip), tokenizer_2=t5, text_encoder_2=tiny_t5(t5))
    return diffusers.FluxPipeline(transformer=transformer, **parts)


def make_tiny_pipeline(name, folder, dtype=torch.bfloat16, max_shard_size=None, **settings):
    """Writes tiny_pipeline(name, **settings) to `folder`, and returns that.

    CLIP's tokenizer is saved in the published form for "flux", and in Transformers 5's for "schnell".
    """
    pipeline = tiny_pipeline(name, **settings).to(dtype=dtype)
    pipeline.save_pretrained(folder, max_shard_size=max_shard_size)
    if name == "flux":
        save_clip_as_published(pipeline.tokenizer, folder / "tokenizer")
    return folder


def load_pipeline(folder, dtype=torch.float32):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Saves a tiny random diffusers pipeline.")
    parser.add_argument("name", choices=PIPELINES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--head-size", type=int, default=32, help="the transformer's: a multiple of 16")
    options = parser.parse_args()
    make_tiny_pipeline(
        options.name, options.folder, getattr(torch, options.dtype), head_size=options.head_size
    )
