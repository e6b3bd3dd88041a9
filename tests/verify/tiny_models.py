"""Tiny random Transformers models of each family, with a tokenizer and a chat template.

Their weights are large enough, and their windows, caps and original contexts small enough, that every
setting changes the logits of a text of 30 tokens.
"""

import json
import shutil
from pathlib import Path

import torch
import transformers

TOKENIZERS = Path(__file__).parents[1] / "fixtures" / "tokenizers"
# For each model_type: its class, and the tokenizer most like its own.
FAMILIES = {
    "llama": ("LlamaForCausalLM", "llama3"),
    "smollm3": ("SmolLM3ForCausalLM", "smollm2"),
    "mistral": ("MistralForCausalLM", "metaspace"),
    "qwen2": ("Qwen2ForCausalLM", "smollm2"),
    "qwen3": ("Qwen3ForCausalLM", "smollm2"),
    "gemma": ("GemmaForCausalLM", "llama2"),
    "gemma2": ("Gemma2ForCausalLM", "llama2"),
    "gemma3_text": ("Gemma3ForCausalLM", "llama2"),
    "phi3": ("Phi3ForCausalLM", "metaspace"),
    "qwen3_moe": ("Qwen3MoeForCausalLM", "smollm2"),
    "granitemoe": ("GraniteMoeForCausalLM", "smollm2"),
    "gpt_oss": ("GptOssForCausalLM", "smollm2"),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", "smollm2"),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", "smollm2"),
    "lfm2": ("Lfm2ForCausalLM", "smollm2"),
    "gemma4_text": ("Gemma4ForCausalLM", "llama2"),
    "gemma4_unified_text": ("Gemma4UnifiedForCausalLM", "llama2"),
    "ministral3": ("Ministral3ForCausalLM", "llama3"),
}
ORIGINAL_CONTEXT = 24
VISION = dict(model_type="siglip_vision_model", hidden_size=16, intermediate_size=24, num_hidden_layers=1,
              num_attention_heads=2, image_size=16, patch_size=4, vision_use_head=False)  # fmt: skip


def settings_of(head_size):
    """What sets each model apart, as Transformers 4 spells it."""

    def long_rope(pairs):
        short, long = ([1 + step * (i + 1) / pairs for i in range(pairs)] for step in (0.5, 6))
        scaling = dict(type="longrope", short_factor=short, long_factor=long)
        return dict(rope_scaling=scaling, original_max_position_embeddings=ORIGINAL_CONTEXT)

    original = dict(factor=4.0, original_max_position_embeddings=64)
    llama3 = dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0) | original
    yarn = dict(beta_fast=8, beta_slow=2, mscale=1.0, mscale_all_dim=0.5, truncate=False) | original
    own_heads = dict(head_dim=head_size, num_attention_heads=8)
    window = dict(sliding_window=7)
    gemma = own_heads | window | dict(query_pre_attn_scalar=head_size // 2)
    gemma3 = gemma | dict(num_hidden_layers=3, sliding_window_pattern=3, rope_local_base_freq=20.0)
    gemma3 |= dict(model_type="gemma3_text", rope_scaling=dict(rope_type="linear", factor=8.0))
    experts = dict(num_experts_per_tok=2, moe_intermediate_size=head_size * 2)
    qwen3_moe = dict(model_type="qwen3_moe", num_experts=5, norm_topk_prob=True) | experts | own_heads
    granite = dict(
        embedding_multiplier=3.0, residual_multiplier=0.4, attention_multiplier=0.4, logits_scaling=0.6
    )
    gpt_oss = dict(model_type="gpt_oss", num_local_experts=5, num_experts_per_tok=2) | own_heads | window
    # Three value heads for each key head.
    qwen3_5 = dict(linear_num_key_heads=2, linear_num_value_heads=6, partial_rotary_factor=0.5) | own_heads
    qwen3_5 |= dict(linear_key_head_dim=head_size, linear_value_head_dim=head_size)
    qwen3_5 |= dict(num_hidden_layers=3, full_attention_interval=3)
    qwen3_5 |= dict(rope_scaling=dict(rope_type="default", mrope_section=[2, 1, 1], mrope_interleaved=True))
    kinds = ["sliding_attention", "full_attention"]
    ropes = dict(
        full_attention=dict(rope_type="proportional", rope_theta=200.0, partial_rotary_factor=0.25),
        sliding_attention=dict(rope_type="default", rope_theta=20.0),
    )
    gemma4 = dict(model_type="gemma4_text", layer_types=kinds, rope_parameters=ropes) | own_heads | window
    gemma4 |= dict(global_head_dim=2 * head_size, final_logit_softcapping=4.0, hidden_size_per_layer_input=0)
    own_values = dict(attention_k_eq_v=True, num_global_key_value_heads=1)
    growth = dict(rope_type="yarn", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5, factor=4.0,
                  original_max_position_embeddings=8)  # fmt: skip
    return {
        "llama": dict(model_type="llama", rope_scaling=llama3),
        "llama-biases": dict(model_type="llama", attention_bias=True, mlp_bias=True),
        "llama-linear": dict(model_type="llama", rope_scaling=dict(type="linear", factor=2.5)),
        "smollm3": dict(model_type="smollm3", num_hidden_layers=3, no_rope_layer_interval=2),
        "mistral": dict(model_type="mistral") | own_heads | window,
        "qwen2": dict(model_type="qwen2", use_sliding_window=False, max_window_layers=1) | window,
        "qwen2-window": dict(model_type="qwen2", use_sliding_window=True, max_window_layers=1) | window,
        "qwen2-yarn": dict(model_type="qwen2", rope_scaling=dict(type="yarn") | original),
        "qwen3": dict(model_type="qwen3", tie_word_embeddings=True) | own_heads,
        "qwen3-yarn": dict(model_type="qwen3", rope_scaling=dict(rope_type="yarn") | yarn) | own_heads,
        # Gemma's own "gelu" means the approximation.
        "gemma": dict(model_type="gemma", hidden_act="gelu", num_key_value_heads=1) | own_heads,
        "gemma-exact-gelu": dict(model_type="gemma", hidden_act="gelu_python") | own_heads,
        "gemma2": dict(model_type="gemma2", attn_logit_softcapping=3.0, final_logit_softcapping=4.0) | gemma,
        "gemma3": gemma3,
        "gemma3-capped": gemma3 | dict(final_logit_softcapping=4.0),
        "gemma3-vision": gemma3,
        "phi3": dict(model_type="phi3", num_key_value_heads=4) | window,
        "phi3-longrope": dict(model_type="phi3") | long_rope(head_size // 2),
        "phi4": dict(model_type="phi3", partial_rotary_factor=0.75, tie_word_embeddings=True)
        | long_rope(head_size * 3 // 8),
        "qwen3_moe": qwen3_moe,
        "qwen3_moe-mixed": qwen3_moe | dict(norm_topk_prob=False, mlp_only_layers=[0]),
        "granitemoe": dict(
            model_type="granitemoe", num_local_experts=5, num_experts_per_tok=3, tie_word_embeddings=True
        )
        | granite,
        "gpt_oss": gpt_oss | dict(rope_scaling=dict(rope_type="yarn", truncate=False) | original),
        "qwen3_5": dict(model_type="qwen3_5_text") | qwen3_5,
        "qwen3_5_moe": dict(
            model_type="qwen3_5_moe_text", num_experts=5, shared_expert_intermediate_size=3 * head_size
        )
        | qwen3_5
        | experts,
        "lfm2": dict(
            model_type="lfm2", layer_types=["conv", "full_attention"], norm_eps=1e-3, block_multiple_of=8
        ),
        "lfm2-biases": dict(
            model_type="lfm2", full_attn_idxs=[0], conv_bias=True, block_auto_adjust_ff_dim=False
        ),
        "gemma4-shared": gemma4
        | dict(
            num_hidden_layers=5,
            layer_types=kinds + kinds[:1] + kinds,
            num_kv_shared_layers=3,
            use_double_wide_mlp=True,
            hidden_size_per_layer_input=head_size,
        ),
        "gemma4-experts": gemma4
        | own_values
        | dict(enable_moe_block=True, num_experts=5, top_k_experts=2, moe_intermediate_size=2 * head_size),
        "gemma4_unified": gemma4 | own_values | dict(model_type="gemma4_unified_text"),
        "ministral3": dict(model_type="ministral3", rope_scaling=growth) | own_heads,
    }


MODELS = list(settings_of(16))


def lora_targets(name):
    """PEFT's settings for all that it can adapt. For Qwen3's experts it finds the parameters by itself."""
    if name.endswith("-vision"):
        return dict(target_modules=r".*language_model.*_proj")
    if name in ("granitemoe", "gpt_oss", "qwen3_5_moe", "gemma4-experts"):
        return dict(
            target_modules="all-linear", target_parameters=["experts.gate_up_proj", "experts.down_proj"]
        )
    return dict(target_modules="all-linear")


def config_of(name, wide, overrides):
    config = dict(
        hidden_size=256 if wide else 64,
        intermediate_size=512 if wide else 88,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        rms_norm_eps=1e-3,
        rope_theta=200.0,
    )
    config |= settings_of(64 if wide else 16)[name]
    architecture, tokenizer_name = FAMILIES[config["model_type"]]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(TOKENIZERS / tokenizer_name)
    config |= dict(vocab_size=len(tokenizer), pad_token_id=None)
    config |= dict(bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id) | overrides
    if config.get("hidden_size_per_layer_input"):
        config["vocab_size_per_layer_input"] = config["vocab_size"]
    if "rope_parameters" in config:
        del config["rope_theta"]
    if name.endswith("-vision"):
        architecture = "Gemma3ForConditionalGeneration"
        config = dict(model_type="gemma3", text_config=config, vision_config=VISION, mm_tokens_per_image=4)
    return dict(architectures=[architecture]) | config, TOKENIZERS / tokenizer_name


def adds_one(model_type, name):
    """Whether the model adds 1 to a norm's weight."""
    if model_type.startswith("qwen3_5"):
        return "linear_attn" not in name
    return model_type.startswith("gemma") and not model_type.startswith("gemma4")


@torch.no_grad()
def randomise(model):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            gain = 2 if "embed_tokens" in name or "lm_head" in name else 1.2
            if "gate_up_proj" in name and model.config.model_type == "gpt_oss":  # to reach its clamps
                gain = 6
            elif "down_proj" in name and model.config.model_type == "gpt_oss":
                gain = 0.1
            parameter.normal_(std=gain / parameter.shape[-1] ** 0.5)
        elif name.endswith("bias"):
            parameter.normal_(std=0.4)
        elif name.endswith("A_log"):  # from heads that remember all to those that forget at once
            parameter.uniform_(-4, 1)
        else:
            parameter.uniform_(0.5, 1.5)
            if name.endswith(
                ("model.norm.weight", "embedding_norm.weight")
            ):  # or a tied head would only repeat the last token
                parameter *= torch.randn_like(parameter).sign()
            if adds_one(model.config.model_type, name):
                parameter -= 1
            elif name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
                parameter *= 0.3  # its scores have no scale
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.4)


def overflow_fp16(model):
    """An `edit` for Gemma 2 or 3: the residual stream and the inputs of o_proj and down_proj pass 65,504."""
    large = ("post_attention_layernorm", "post_feedforward_layernorm", "v_proj", "up_proj")
    for name, parameter in model.named_parameters():
        if name.split(".")[-2] in large:
            parameter *= 2**17


def make_tiny_model(name, folder, wide=False, version=5, dtype=torch.bfloat16, edit=None, **overrides):
    """Writes one of MODELS to `folder`, and returns that.

    With `wide`, every matrix's rows are multiples of 256 long, and heads are of 64. `version` is that of
    Transformers whose form config.json has. `edit` may change the model's weights, and `overrides` its
    configuration.
    """
    config, tokenizer = config_of(name, wide, overrides)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    randomise(model)
    if edit:
        with torch.no_grad():
            edit(model)
    model.to(dtype).save_pretrained(folder)
    if version == 4:
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer / file, folder / file)
    return folder
