"""Time Transformers + PEFT on the step that `temper bench train` times, and print the same JSON.

    python bench/peft_train.py CONFIG.json --batch 2 --seq 256 [--recompute] [--compile] [--fused-loss]

It uses an NVIDIA GPU in bf16 where there is one, else the CPU in fp32. `--compile --fused-loss`, which needs
liger-kernel, is the fastest setting that we know of.
"""

import argparse
import importlib
import json
import resource
import statistics
import sys
import time

import peft
import torch
import transformers

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def peak_bytes(gpu: bool) -> int:
    if gpu:
        return int(torch.cuda.max_memory_reserved())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    for name, default in [("batch", 1), ("seq", 512), ("rank", 16), ("warmup", 3), ("steps", 6)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ["recompute", "compile", "fused-loss"]:
        parser.add_argument(f"--{name}", action="store_true")
    args = parser.parse_args()
    if args.fused_loss:
        liger = importlib.import_module("liger_kernel.transformers")
        liger.apply_liger_kernel_to_llama(rope=False, rms_norm=False, swiglu=False)

    gpu = torch.cuda.is_available()
    device = "cuda" if gpu else "cpu"
    config = transformers.AutoConfig.from_pretrained(args.config)
    with torch.device(device):
        base = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if gpu else torch.float32
        )
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", r=args.rank, lora_alpha=args.rank, target_modules=PROJECTIONS
    )
    if args.recompute:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(base, lora).train()
    if args.compile:
        for layer in base.model.layers:
            layer.compile()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-4, weight_decay=0, fused=True)

    seconds = []
    for _ in range(args.warmup + args.steps):
        ids = torch.randint(config.vocab_size, (args.batch, args.seq), device=device)
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=gpu):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the GPU
        seconds.append(time.perf_counter() - start)
    rate = args.batch * args.seq / statistics.median(seconds[args.warmup :])
    print(json.dumps({"tokens_per_s": rate, "peak_gib": peak_bytes(gpu) / 2**30}))


if __name__ == "__main__":
    main()
