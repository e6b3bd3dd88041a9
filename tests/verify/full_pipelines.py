"""The published pipelines' parts at their full sizes, with zeros for weights, in sparse files."""

import json
import shutil

import diffusers
import torch
import transformers


def parts(name):
    """The class and the settings of each folder's model."""
    vae = dict(
        block_out_channels=(128, 256, 512, 512), down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4, layers_per_block=2, latent_channels=16, sample_size=1024,
        scaling_factor=0.3611, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False,
    )  # fmt: skip
    if name == "zimage":
        qwen = dict(hidden_size=2560, intermediate_size=9728, num_hidden_layers=36, num_key_value_heads=8,
                    tie_word_embeddings=True)  # fmt: skip
        return dict(
            vae=(diffusers.AutoencoderKL, vae),
            transformer=(diffusers.ZImageTransformer2DModel, {}),
            text_encoder=(transformers.Qwen3ForCausalLM, qwen),
        )
    clip = dict(hidden_size=768, intermediate_size=3072, num_attention_heads=12, eos_token_id=2)
    t5 = dict(d_model=4096, d_ff=10240, num_layers=24, num_heads=64, feed_forward_proj="gated-gelu")
    return dict(
        vae=(diffusers.AutoencoderKL, vae),
        transformer=(diffusers.FluxTransformer2DModel, dict(guidance_embeds=name == "flux")),
        text_encoder=(transformers.CLIPTextModel, clip),
        text_encoder_2=(transformers.T5EncoderModel, t5),
    )


def save_zeros(model, path, prefix=""):
    header, size = {}, 0
    for name, parameter in model.named_parameters():
        end = size + 2 * parameter.numel()
        header[prefix + name] = dict(dtype="BF16", shape=parameter.shape, data_offsets=[size, end])
        size = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + size)
    return size // 2


def save_part(name, part, folder):
    """Replaces what is in `folder`, and returns the count of parameters."""
    kind, settings = parts(name)[part]
    shutil.rmtree(folder, ignore_errors=True)
    with torch.device("meta"):
        if issubclass(kind, diffusers.ModelMixin):
            model = kind(**settings)
            model.save_config(folder)
            return save_zeros(model, folder / "diffusion_pytorch_model.safetensors")
        model = kind(kind.config_class(**settings))
    model.config.save_pretrained(folder)
    prefix = "text_model." if kind is transformers.CLIPTextModel else ""
    return save_zeros(model, folder / "model.safetensors", prefix)
