"""What diffusers + PEFT compute, in the terms that Temper has."""

import math

import diffusers
import numpy as np
import peft
import torch
from PIL import Image, ImageDraw

SHAPES = {"a red circle": "red", "a blue square": "blue", "a green triangle": "green"}


def noise(seed, count):
    """gaussian_noise(Random(seed), count): SplitMix64, and Box and Muller's method."""

    def mix(x):
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return x ^ (x >> np.uint64(31))

    steps = np.arange(1, count // 2 + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = mix(mix(mix(np.array([seed], np.uint64))) + steps)
    radius = np.sqrt(-2 * np.log(((bits >> np.uint64(40)) + 1) / 2**24))
    angle = (bits & np.uint64(0xFFFFFF)) / 2**24 * 2 * math.pi
    return torch.tensor(np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).ravel()).float()


def is_flux(transformer):
    return "joint_attention_dim" in transformer.config


def noise_latents(transformer, seed, rows, columns):
    """[1, 16, rows, columns]. Temper draws it patch by patch."""
    values = noise(seed, rows * columns * 16)
    if is_flux(transformer):
        return diffusers.FluxPipeline._unpack_latents(values.view(1, -1, 64), 8 * rows, 8 * columns, 8)
    return values.view(rows // 2, columns // 2, 2, 2, 16).permute(4, 0, 2, 1, 3).reshape(1, 16, rows, columns)


def velocity(transformer, latents, tokens, pooled, level, guidance):
    """The estimate of noise minus latents, with the calls that the pipelines make."""
    time = torch.tensor([level])
    if not is_flux(transformer):
        return -transformer([latents[0, :, None]], 1 - time, [tokens], return_dict=False)[0][0][None, :, 0]
    _, channels, rows, columns = latents.shape
    flux = diffusers.FluxPipeline
    packed = transformer(
        hidden_states=flux._pack_latents(latents, 1, channels, rows, columns),
        timestep=time,
        guidance=torch.full_like(time, guidance) if transformer.config.guidance_embeds else None,
        pooled_projections=pooled,
        encoder_hidden_states=tokens[None],
        txt_ids=torch.zeros(len(tokens), 3),
        img_ids=flux._prepare_latent_image_ids(1, rows // 2, columns // 2, latents.device, torch.float32),
        return_dict=False,
    )[0]
    return flux._unpack_latents(packed, 8 * rows, 8 * columns, 8)


def with_random_lora(transformer, chosen, seed=0, std=0.05, **settings):
    """A PEFT model with an adapter on each linear layer whose path `chosen` accepts."""
    torch.manual_seed(seed)
    linear = [name for name, each in transformer.named_modules() if isinstance(each, torch.nn.Linear)]
    config = peft.LoraConfig(
        target_modules=list(filter(chosen, linear)), **dict(r=4, lora_alpha=6) | settings
    )
    tuned = peft.get_peft_model(transformer, config)
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=std)
    return tuned


def step(tuned, inputs):
    """What tests/probe/image_step writes."""
    transformer = tuned.get_base_model()
    level, guidance, weight = inputs["settings"].tolist()
    latents = inputs["latents"].permute(2, 0, 1)[None]
    prompt = inputs["tokens"], inputs["pooled"]
    added = noise_latents(transformer, 5, *latents.shape[2:])
    noisy = torch.lerp(latents, added, level)
    predicted = velocity(transformer, noisy, *prompt, level, guidance)
    loss = weight * torch.nn.functional.mse_loss(predicted, added - latents)
    tuned.zero_grad()
    loss.backward()
    results = {
        name.replace(".default", ""): parameter.grad
        for name, parameter in tuned.named_parameters()
        if parameter.requires_grad
    }
    with torch.no_grad():
        results["velocity"] = velocity(transformer, latents, *prompt, level, guidance)[0].permute(1, 2, 0)
    return {key: value.detach() for key, value in (results | {"loss": loss[None]}).items()}


def generated(pipeline, prompt, size, seed, steps, guidance, **more):
    """As bytes in floats, [rows, columns, 3]."""
    width, height = size
    latents = noise_latents(pipeline.transformer, seed, height // 8, width // 8)
    if is_flux(pipeline.transformer):
        latents = pipeline._pack_latents(latents, 1, *latents.shape[1:])
    settings = dict(width=width, height=height, num_inference_steps=steps, guidance_scale=guidance)
    return pixels(pipeline(prompt, latents=latents, **settings, **more).images[0])


def pixels(image):
    return torch.tensor(np.array(image if isinstance(image, Image.Image) else Image.open(image))).float()


def draw_shapes(folder, side=32):
    """Writes SHAPES with their captions, and returns the images."""
    folder.mkdir()
    near, far = side // 8, side - side // 8
    drawn = []
    for caption, colour in SHAPES.items():
        image = Image.new("RGB", (side, side), "white")
        draw = ImageDraw.Draw(image)
        if "triangle" in caption:
            draw.polygon([(side // 2, near), (far, far), (near, far)], colour)
        else:
            (draw.ellipse if "circle" in caption else draw.rectangle)((near, near, far, far), colour)
        image.save(folder / f"{colour}.png")
        (folder / f"{colour}.txt").write_text(caption)
        drawn.append(pixels(image))
    return torch.stack(drawn)
