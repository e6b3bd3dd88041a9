"""Image transformers, their LoRAs and their images, against diffusers + PEFT."""

import json
import os
import subprocess

import diffusers
import image_reference as theirs
import peft
import pytest
import tiny_pipelines as tiny
import torch
from conftest import BUILD, runner
from full_pipelines import save_part
from reference import error
from safetensors.torch import load_file, save_file

DEVICE = os.environ.get("TEMPER_DEVICE", "cpu")
PROMPT = "a photo of a red cat"
SIZE = (80, 48)
# Against diffusers in fp32. A GPU's are twice the errors that diffusers makes in bf16 with Z-Image. With
# FLUX.1 it errs ten times as much, since it rounds the timestep, which would make too loose a bound.
BOUNDS = (
    dict(velocity=2e-5, loss=1e-5, gradient=2e-4, bytes=0.02)
    if DEVICE == "cpu"
    else dict(velocity=0.022, loss=2**-8, gradient=0.073, bytes=1.3)
)
image_step = runner(BUILD / "tests" / "image_step")


def in_layers(name):
    return name.split(".")[0].endswith(("blocks", "layers", "refiner"))


def ours(temper, model, folder, *flags, steps=3, guidance=2.5):
    file = folder / "image.png"
    temper("image", model, "-p", PROMPT, "-o", file, "--overwrite", "--size", "{}x{}".format(*SIZE),
           "--seed", 7, "--steps", steps, "--guidance", guidance, "--max-length", 40, "--device", DEVICE,
           *flags)  # fmt: skip
    return theirs.pixels(file)


def wanted(pipeline, steps=3, guidance=2.5, **more):
    return theirs.generated(pipeline, PROMPT, SIZE, 7, steps, guidance, max_sequence_length=40, **more)


def expect_image(image, folder, prepare=lambda pipeline: None, **settings):
    pipeline = tiny.load_pipeline(folder)
    prepare(pipeline)
    exact = wanted(pipeline, **settings)
    difference = (image - exact).abs().mean().item()
    print(f"{folder.name} on {DEVICE}: bytes differ by {difference:.3g} on average")
    assert difference < BOUNDS["bytes"]
    assert exact.std() > 10


@pytest.mark.parametrize(
    ("name", "chosen", "rank"),
    [
        ("zimage", in_layers, 4),
        ("zimage", lambda name: name.startswith("layers.1.") and "to_k" in name, 40),
        ("flux", in_layers, 16),
        ("flux", lambda name: name.endswith(("0.norm1_context.linear", "1.proj_mlp")), 4),
        ("schnell", in_layers, 40),
    ],
)
def test_a_step_matches(pipelines, tmp_path, name, chosen, rank):
    tuned = theirs.with_random_lora(tiny.load_pipeline(pipelines[name]).transformer, chosen, r=rank)
    tuned.save_pretrained(tmp_path / "lora")
    inputs = dict(
        latents=torch.randn(14, 22, 16),
        tokens=torch.randn(37, tiny.TEXT_WIDTH),
        pooled=torch.randn(1, tiny.POOLED_WIDTH),
        settings=torch.tensor([0.625, 2.0, 1.3]),
    )
    save_file(inputs, tmp_path / "inputs")
    image_step(
        pipelines[name] / "transformer", tmp_path / "lora", tmp_path / "inputs", tmp_path / "out", DEVICE
    )
    results, exact = load_file(tmp_path / "out"), theirs.step(tuned, inputs)
    assert results.keys() == exact.keys()
    errors = {key: error(results[key], exact[key]) for key in ("velocity", "loss")}
    # No loss depends on the last layer's queries for the text, so some gradients may be zero.
    gradients = [error(results[key], exact[key]) for key in exact if "lora_" in key and exact[key].any()]
    errors["gradient"] = torch.tensor(gradients).max().item()
    print(f"{name} on {DEVICE}: {errors}")
    assert all(found < BOUNDS[key] for key, found in errors.items()), errors


@pytest.mark.parametrize(
    ("name", "guidance"), [("zimage", 0), ("zimage", 2.5), ("flux", 2.5), ("schnell", 0)]
)
def test_an_image_matches(temper, pipelines, tmp_path, name, guidance):
    negative = dict(negative_prompt="a dog") if name == "zimage" and guidance else {}
    flags = ["--negative-prompt", "a dog"] if negative else []
    image = ours(temper, pipelines[name], tmp_path, *flags, guidance=guidance)
    expect_image(image, pipelines[name], guidance=guidance, **negative)


@pytest.mark.parametrize("name", ["zimage", "flux"])
def test_diffusers_loads_our_lora_and_gives_our_image(temper, pipelines, tmp_path, name):
    theirs.draw_shapes(tmp_path / "data")
    run = tmp_path / "run"
    temper("train", pipelines[name], tmp_path / "data", "-o", run, "--resolution", 32, "--steps", 6,
           "--lr", 5e-3, "--rank", 5, "--alpha", 8, "--max-length", 24, "--device", DEVICE)  # fmt: skip
    file = run / "pytorch_lora_weights.safetensors"
    image = ours(temper, pipelines[name], tmp_path, "--adapter", file)
    expect_image(image, pipelines[name], lambda pipeline: pipeline.load_lora_weights(run))
    assert (image - ours(temper, pipelines[name], tmp_path)).abs().mean() > 3

    def load_with_peft(pipeline):
        peft.PeftModel.from_pretrained(pipeline.transformer, run)

    expect_image(ours(temper, run, tmp_path), pipelines[name], load_with_peft)


def random_pairs(shapes, key, alpha=None):
    generator = torch.Generator().manual_seed(1)
    tensors = {}
    for i, (module, (out, width)) in enumerate(shapes.items()):
        rank = 2 + i % 3 if alpha else 4
        for part, shape in enumerate([(rank, width), (out, rank)]):
            tensors[key(module, part)] = (0.15 * torch.randn(shape, generator=generator)).half()
        if alpha:
            tensors[key(module, 0).removesuffix("lora_down.weight") + "alpha"] = torch.tensor(alpha)
    return tensors


def original_flux_shapes(width):
    double = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
    single = {"linear1": (7, 1), "linear2": (1, 5), "modulation.lin": (3, 1)}
    shapes = {f"double_blocks.1.{s}_{name}": shape for s in ("img", "txt") for name, shape in double.items()}
    shapes |= {f"single_blocks.0.{name}": shape for name, shape in single.items()}
    return {name: (out * width, inner * width) for name, (out, inner) in shapes.items()}


def test_loras_with_the_original_names(temper, pipelines, tmp_path):
    """diffusers' LoRA converters take only the full width, so this follows its converter of checkpoints."""
    width = 64
    shapes = original_flux_shapes(width) | {
        "final_layer.adaLN_modulation.1": (2 * width, width),
        "img_in": (width, 64),
    }
    tensors = random_pairs(
        shapes,
        lambda module, part: f"lora_unet_{module.replace('.', '_')}.lora_{('down', 'up')[part]}.weight",
        3.0,
    )
    save_file(tensors | {"lora_te1_text_model_x.alpha": torch.tensor(1.0)}, tmp_path / "kohya.safetensors")
    names = {
        "img_mod.lin": ["norm1.linear"], "txt_mod.lin": ["norm1_context.linear"],
        "img_attn.qkv": ["attn.to_q", "attn.to_k", "attn.to_v"], "img_attn.proj": ["attn.to_out.0"],
        "txt_attn.qkv": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
        "txt_attn.proj": ["attn.to_add_out"],
        "img_mlp.0": ["ff.net.0.proj"], "img_mlp.2": ["ff.net.2"],
        "txt_mlp.0": ["ff_context.net.0.proj"], "txt_mlp.2": ["ff_context.net.2"],
        "linear1": ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"], "linear2": ["proj_out"],
        "modulation.lin": ["norm.linear"],
    }  # fmt: skip

    @torch.no_grad()
    def merge(pipeline):
        for module in shapes:
            key = "lora_unet_" + module.replace(".", "_")
            down, up = (tensors[f"{key}.lora_{part}.weight"].float() for part in ("down", "up"))
            update = 0.5 * 3.0 / len(down) * up @ down
            if module == "img_in":
                paths = ["x_embedder"]
            elif module.startswith("final"):
                paths, update = (
                    ["norm_out.linear"],
                    diffusers.loaders.single_file_utils.swap_scale_shift(update, None),
                )
            else:
                kind, layer, rest = module.split(".", 2)
                block = "transformer_blocks" if kind == "double_blocks" else "single_transformer_blocks"
                paths = [f"{block}.{layer}.{name}" for name in names[rest]]
            weights = [pipeline.transformer.get_submodule(path).weight for path in paths]
            for weight, part in zip(weights, update.split([len(weight) for weight in weights]), strict=True):
                weight += part

    done = ours(temper, pipelines["flux"], tmp_path, "--adapter", f"{tmp_path}/kohya.safetensors:0.5")
    expect_image(done, pipelines["flux"], merge)


def test_xlabs_names_fp8_and_a_lora_of_clip(temper, pipelines, tmp_path):
    """diffusers' converters take XLabs' names at any width, and Kohya's for CLIP."""
    shapes = {f"double_blocks.1.processor.qkv_lora{i}": (192, 64) for i in (1, 2)}
    shapes |= {f"double_blocks.0.processor.proj_lora{i}": (64, 64) for i in (1, 2)}
    shapes |= {
        "single_blocks.1.processor.qkv_lora": (192, 64),
        "single_blocks.0.processor.proj_lora": (64, 320),
    }
    xlabs = random_pairs(shapes, lambda module, part: f"{module}.{('down', 'up')[part]}.weight")
    xlabs = {key: x.to(torch.float8_e4m3fn if "up" in key else torch.float8_e5m2) for key, x in xlabs.items()}
    shapes = {"0_self_attn_v_proj": (32, 32), "0_self_attn_out_proj": (32, 32), "1_mlp_fc1": (64, 32)}
    start = "lora_te1_text_model_encoder_layers_"
    clip = random_pairs(shapes, lambda module, part: f"{start}{module}.lora_{('down', 'up')[part]}.weight")
    clip |= {f"{start}{module}.alpha": torch.tensor(8) for module in shapes}
    save_file(xlabs | clip, tmp_path / "both.safetensors")

    def load(pipeline):
        pipeline.load_lora_weights({key: x.float() for key, x in xlabs.items()}, adapter_name="xlabs")
        converted = diffusers.loaders.lora_conversion_utils._convert_kohya_flux_lora_to_diffusers(
            {key: x.float() for key, x in clip.items()}
        )
        pipeline.load_lora_into_text_encoder(converted, None, pipeline.text_encoder, prefix="text_encoder")

    done = ours(temper, pipelines["flux"], tmp_path, "--adapter", tmp_path / "both.safetensors")
    expect_image(done, pipelines["flux"], load)


def test_a_lora_with_fused_and_split_names(temper, pipelines, tmp_path):
    shapes = {"qkv": (288, 96)} | dict.fromkeys(["out", "to.q", "to.k", "to.v", "to_out.0"], (96, 96))
    start = "diffusion_model.layers.0.attention."
    tensors = random_pairs(shapes, lambda module, part: f"{start}{module}.lora.{('down', 'up')[part]}.weight")
    save_file(tensors | {f"{start}to_q.alpha": torch.tensor(2)}, tmp_path / "twice.safetensors")
    done = ours(temper, pipelines["zimage"], tmp_path, "--adapter", tmp_path / "twice.safetensors")
    expect_image(
        done, pipelines["zimage"], lambda loaded: loaded.load_lora_weights(tmp_path / "twice.safetensors")
    )


def test_two_loras_as_diffusers_and_comfyui_save_them(temper, pipelines, tmp_path):
    folder = pipelines["zimage"]
    tuned = theirs.with_random_lora(tiny.load_pipeline(folder).transformer, lambda name: "t_emb" not in name,
                                    rank_pattern={"to_q": 7}, alpha_pattern={"w2": 11})  # fmt: skip
    state = {
        key.removeprefix("base_model.model."): value
        for key, value in peft.get_peft_model_state_dict(tuned).items()
    }
    diffusers.ZImagePipeline.save_lora_weights(
        tmp_path / "first", state, transformer_lora_adapter_metadata=tuned.peft_config["default"].to_dict()
    )
    shapes = {
        "layers.0.attention.qkv": (288, 96),
        "layers.0.attention.out": (96, 96),
        "layers.1.feed_forward.w3": (256, 96),
    }
    second = tmp_path / "second.safetensors"
    fused = random_pairs(shapes, lambda module, part: f"diffusion_model.{module}.lora_{'AB'[part]}.weight")
    save_file(fused, second)
    apart = {key.replace(".out.", ".to_out.0."): value for key, value in fused.items() if "qkv" not in key}
    for i, letter in enumerate("qkv"):  # diffusers does not read the fused names
        for key in (key for key in fused if "qkv" in key):
            apart[key.replace("qkv", f"to_{letter}")] = (
                fused[key].chunk(3)[i] if "lora_B" in key else fused[key]
            )

    def load(pipeline):
        pipeline.load_lora_weights(tmp_path / "first", adapter_name="first")
        pipeline.load_lora_weights(apart, adapter_name="second")
        pipeline.set_adapters(["first", "second"], [1.0, -0.7])

    expect_image(
        ours(temper, folder, tmp_path, "--adapter", tmp_path / "first", "--adapter", f"{second}:-0.7"),
        folder,
        load,
    )


@pytest.mark.parametrize(
    ("name", "parameters"), [("zimage", 6_154_908_736), ("flux", 11_901_408_320), ("schnell", 11_891_178_560)]
)
def test_full_size_names_and_shapes(tmp_path, name, parameters):
    assert save_part(name, "transformer", tmp_path) == parameters
    image_step(tmp_path)

    config = json.loads((tmp_path / "config.json").read_text())
    key = "n_layers" if "n_layers" in config else "num_single_layers"
    (tmp_path / "config.json").write_text(json.dumps(config | {key: config[key] - 1}))
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        image_step(tmp_path)
    assert "no place for the tensor" in refusal.value.stderr
