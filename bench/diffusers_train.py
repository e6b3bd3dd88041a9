"""Time diffusers + PEFT on the step that `temper bench train` times for an image model, on an NVIDIA GPU.

    python bench/diffusers_train.py CONFIG.json [--resolution 1024] [--seq 512] [--recompute LAYERS]

It prints a line of JSON for each of PyTorch's fast kinds of attention. The adapter is in bf16 like the
weights, with no autocast, which is the fastest eager setting that we know of.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import diffusers
import peft
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

STACKS = ("layers", "transformer_blocks", "single_transformer_blocks")


def random_model(config: Path, rank: int) -> torch.nn.Module:
    settings = json.loads(config.read_text())
    with torch.device("meta"):
        model = getattr(diffusers, settings["_class_name"]).from_config(settings)
    model.to(torch.bfloat16).to_empty(device="cuda").requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.fill_(0 if name.endswith("bias") else 1)
        else:
            parameter.normal_(std=0.02)
    targets = [
        name
        for name, each in model.named_modules()
        if isinstance(each, torch.nn.Linear) and name.startswith(STACKS)
    ]
    model.add_adapter(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets))
    tuned: torch.nn.Module = model.train()
    return tuned


def recompute_first_layers(model: torch.nn.Module, count: int) -> None:
    chosen = [layer for stack in STACKS for layer in getattr(model, stack, [])][:count]

    def call(layer: torch.nn.Module, *inputs: object) -> object:
        return checkpoint(layer, *inputs, use_reentrant=False) if layer in chosen else layer(*inputs)

    model.enable_gradient_checkpointing(call)


def loss_function(model: torch.nn.Module, side: int, seq: int) -> Callable[[], torch.Tensor]:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    config = model.config
    flux = "joint_attention_dim" in config
    latents = normal(1, side * side, 64) if flux else normal(16, 1, 2 * side, 2 * side)
    text = normal(seq, config["joint_attention_dim" if flux else "cap_feat_dim"])
    pooled, guidance = normal(1, 768), torch.ones(1, device="cuda")
    text_ids = torch.zeros(seq, 3, device="cuda")
    image_ids = torch.cartesian_prod(
        torch.zeros(1), torch.arange(side * 1.0), torch.arange(side * 1.0)
    ).cuda()

    def loss() -> torch.Tensor:
        level, noise = torch.rand(1, device="cuda"), torch.randn_like(latents)
        noisy = torch.lerp(latents, noise, level.bfloat16())
        if flux:
            told = guidance if config["guidance_embeds"] else None
            velocity = model(noisy, text[None], pooled, level, image_ids, text_ids, told, return_dict=False)[
                0
            ]
        else:
            velocity = -model([noisy], 1 - level, [text], return_dict=False)[0][0]
        return torch.nn.functional.mse_loss(velocity.float(), (noise - latents).float())

    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    for name, default in [("resolution", 1024), ("seq", 512), ("rank", 16), ("warmup", 3), ("steps", 6)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--recompute", type=int, default=0, help="how many layers, if the step does not fit")
    args = parser.parse_args()
    model = random_model(args.config, args.rank)
    if args.recompute:
        recompute_first_layers(model, args.recompute)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-4, weight_decay=0, fused=True)
    loss = loss_function(model, args.resolution // 16, args.seq)

    for attention in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
        seconds = []
        for _ in range(args.warmup + args.steps):
            start = time.perf_counter()
            with sdpa_kernel(attention):
                loss().backward()
            norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            norm.item()  # waits for the GPU
            seconds.append(time.perf_counter() - start)
        figures = {
            "attention": attention.name,
            "steps_per_s": 1 / statistics.median(seconds[args.warmup :]),
            "peak_gib": torch.cuda.max_memory_reserved() / 2**30,
        }
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
