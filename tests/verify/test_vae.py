"""The VAE against diffusers' AutoencoderKL. TEMPER_DEVICE names a real GPU to use in place of the CPU."""

import json
import math
import os
import subprocess

import diffusers
import pytest
import torch
from conftest import BUILD, runner
from diffusers.image_processor import VaeImageProcessor
from full_pipelines import save_part
from safetensors.torch import load_file, save_file
from tiny_pipelines import tiny_vae

PROBE = BUILD / "tests" / "vae_probe"
DEVICE = os.environ.get("TEMPER_DEVICE", "cpu")
WEIGHTS = "diffusion_pytorch_model.safetensors"
vae_probe = runner(PROBE)


def blocks(*widths):
    return dict(
        block_out_channels=widths,
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
    )


# Cheap at a megapixel.
NARROW = dict(**blocks(8, 8, 8, 8, 8), layers_per_block=1, norm_num_groups=2, latent_channels=2)


def write_inputs(vae, folder, width, height):
    """Noise over a slope, so that tiles differ in their statistics."""
    generator = torch.Generator().manual_seed(width)
    reduction = 2 ** (len(vae.config.block_out_channels) - 1)

    def sloped(rows, columns, channels):
        slope = torch.linspace(0, 1, rows)[:, None, None] * torch.linspace(0, 1, columns)[:, None]
        return (slope + torch.rand(rows, columns, channels, generator=generator)) / 2

    inputs = {
        "image": (255 * sloped(height, width, 3)).to(torch.uint8),
        "latents": 4 * sloped(height // reduction, width // reduction, vae.config.latent_channels) - 1.5,
    }
    save_file(inputs, folder / "in.safetensors")
    return inputs


def run(folder, width, height, command=vae_probe, device=DEVICE):
    done = command(folder, device, width, height, folder / "in.safetensors", folder / "out.safetensors")
    assert "warning" not in done.stderr
    report = json.loads(done.stdout)
    assert report["loaded"] == report["encoder"]["weights"] + report["decoder"]["weights"]
    return load_file(folder / "out.safetensors")


@torch.no_grad()
def by_diffusers(vae, inputs):
    processor = VaeImageProcessor(do_resize=False)
    scale, shift = vae.config.scaling_factor, vae.config.shift_factor or 0
    pixels = processor.preprocess(inputs["image"].permute(2, 0, 1)[None] / 255)
    encoded = vae.encode(pixels.to(vae.device, vae.dtype)).latent_dist
    latents = inputs["latents"].permute(2, 0, 1)[None] / scale + shift
    decoded = vae.decode(latents.to(vae.device, vae.dtype)).sample
    results = {
        "mean": (encoded.mean.float() - shift) * scale,
        "deviation": encoded.std.float() * scale,
        "image": 255 * processor.postprocess(decoded.float(), output_type="pt"),
    }
    return {name: value[0].permute(1, 2, 0).cpu() for name, value in results.items()}


def assert_agreement(vae, inputs, got, device=DEVICE):
    wanted = by_diffusers(vae, inputs)
    assert wanted["image"].std() > 20
    if device == "cpu":
        torch.testing.assert_close(got["mean"], wanted["mean"], rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(got["deviation"], wanted["deviation"], rtol=2e-4, atol=0)
        torch.testing.assert_close(got["image"].float(), wanted["image"], rtol=0, atol=0.52)
        return
    # A GPU may be as far from f32 as diffusers itself is in bf16.
    rounded = by_diffusers(vae.bfloat16(), inputs)
    rounded["image"] = rounded["image"].round()
    for name, value in wanted.items():
        assert (got[name] - value).norm() < 1.5 * (rounded[name] - value).norm(), name


def compare(vae, folder, width, height, **how):
    vae.save_pretrained(folder)
    inputs = write_inputs(vae, folder, width, height)
    assert_agreement(vae, inputs, run(folder, width, height, **how), how.get("device", DEVICE))


@pytest.mark.parametrize(
    ("config", "width", "height"),
    [
        ({}, 72, 40),
        (dict(**blocks(6, 21), norm_num_groups=3, latent_channels=3, layers_per_block=1, shift_factor=None,
              use_quant_conv=True, use_post_quant_conv=True, act_fn="swish"), 14, 22),
        (dict(**blocks(32), norm_num_groups=32, mid_block_add_attention=False), 7, 5),
        (dict(**blocks(8), norm_num_groups=1, layers_per_block=1), 55, 59),
    ],
    ids=["like_flux", "odd_widths_and_quant_convs", "no_attention", "attention_in_chunks"],
)  # fmt: skip
def test_agrees_with_diffusers(tmp_path, config, width, height):
    compare(tiny_vae(**config), tmp_path, width, height)


def test_the_largest_untiled_image_goes_in_strips_without_seams(tmp_path):
    compare(tiny_vae(**NARROW, mid_block_add_attention=False), tmp_path, 1152, 1152)


# The last column of tiles is narrower than the overlap, and the one before it is cut short too.
def test_a_larger_image_is_tiled_as_by_diffusers(tmp_path):
    vae = tiny_vae(**NARROW, sample_size=512)
    vae.enable_tiling()
    compare(vae, tmp_path, 1200, 1120)


@pytest.mark.parametrize(("chip", "device"), [("apple", "metal"), ("gfx942", "rocm")])
def test_agrees_on_emulated_gpus(emulate, tmp_path, chip, device):
    vae = tiny_vae(**blocks(12, 24), norm_num_groups=6, layers_per_block=1)
    compare(vae, tmp_path, 16, 12, command=lambda *args: emulate(chip, "--exec", PROBE, *args), device=device)


def full_size(folder):
    assert save_part("flux", "vae", folder) == 83_819_683
    with torch.device("meta"):
        return diffusers.AutoencoderKL.from_config(diffusers.AutoencoderKL.load_config(folder))


def test_takes_every_tensor_of_the_full_size_vae(tmp_path):
    vae = full_size(tmp_path)
    write_inputs(vae, tmp_path, 16, 8)
    assert run(tmp_path, 16, 8)["mean"].shape == (1, 2, 16)


@pytest.mark.parametrize(("width", "height"), [(1024, 1024), (1152, 1152), (1536, 640), (4096, 3072)])
def test_measures_without_weights_and_fits_2_gib(emulate, tmp_path, width, height):
    full_size(tmp_path)
    report = json.loads(emulate("apple", "--exec", PROBE, tmp_path, "metal", width, height).stdout)
    assert report["encoder"]["weights"] + report["decoder"]["weights"] == pytest.approx(2 * 83.8e6, rel=0.01)
    for half in report.values():
        assert 2**29 < half["workspace"] <= 2**31


@pytest.fixture
def saved(tmp_path):
    vae = tiny_vae(**NARROW)
    vae.save_pretrained(tmp_path)
    write_inputs(vae, tmp_path, 32, 16)
    return tmp_path


def refusal(folder, width=32, height=16):
    with pytest.raises(subprocess.CalledProcessError) as raised:
        run(folder, width, height)
    assert raised.value.returncode == 1
    assert str(folder) in raised.value.stderr
    return raised.value.stderr


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_refuses_by_name_the_settings_that_it_cannot_honour(saved):
    original = (saved / "config.json").read_text()
    for key, value in [
        ("_class_name", "AutoencoderTiny"), ("act_fn", "relu"), ("in_channels", 4), ("out_channels", 1),
        ("latents_mean", [0, 0]), ("latents_std", [1, 1]),
        ("down_block_types", ["AttnDownEncoderBlock2D"] * 5), ("up_block_types", ["UpDecoderBlock2D"]),
        ("up_block_types", None), ("block_out_channels", [8, 8, 8, 8, 9]), ("block_out_channels", []),
        ("block_out_channels", "8"), ("layers_per_block", 10**6), ("scaling_factor", 0),
        ("shift_factor", "0"), ("use_quant_conv", 1), ("norm_num_groups", 0), ("patch_size", 2),
    ]:  # fmt: skip
        (saved / "config.json").write_text(original)
        edit_config(saved, **{key: value})
        assert f'"{key}"' in refusal(saved)


def test_refuses_sizes_that_it_cannot_take(saved):
    assert "multiples of 16" in refusal(saved, 32, 24)
    edit_config(saved, sample_size=1000)
    assert '"sample_size" should be a multiple of 64' in refusal(saved, 2048, 2048)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("decoder.mid_block.attentions.0.to_q.bias", None, "to_q.bias is missing"),
        ("encoder.conv_in.weight", torch.zeros(8, 3, 1, 1), "calls for floats of shape [8, 3, 3, 3]"),
        ("post_quant_conv.bias", torch.zeros(2), 'no place for the tensor "post_quant_conv.bias"'),
        ("encoder.conv_out.bias", torch.full((4,), math.inf), "encoding an image of 32 x 16 gave values"),
        ("decoder.conv_in.bias", torch.full((8,), math.nan), "decoding an image of 32 x 16 gave values"),
    ],
)
def test_refuses_faulty_tensors(saved, name, value, message):
    tensors = {key: each.clone() for key, each in load_file(saved / WEIGHTS).items()} | {name: value}
    save_file({key: each for key, each in tensors.items() if each is not None}, saved / WEIGHTS)
    assert message in refusal(saved)
