"""Trains one model on several numbers of ranks, compares the losses and times the exchange of gradients.

The model is small and random, but by default its adapter has the 41,943,040 values of Llama 3.1 8B's at
rank 16. It needs mpirun, and nothing beyond Python's own library.
"""

import argparse
import json
import math
import random
import shutil
import statistics
import struct
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TINY = ROOT / "tests" / "fixtures" / "tiny_llama" / "model"
WIDTH, MLP_WIDTH, HEADS, RANK = 512, 1536, 8, 256


def write_model(folder: Path, layers: int) -> None:
    shutil.copytree(TINY, folder)
    config = json.loads((TINY / "config.json").read_text())
    config |= {"hidden_size": WIDTH, "intermediate_size": MLP_WIDTH, "num_hidden_layers": layers}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "head_dim": WIDTH // HEADS}
    (folder / "config.json").write_text(json.dumps(config))

    shapes = {name: [config["vocab_size"], WIDTH] for name in ("model.embed_tokens", "lm_head")}
    shapes["model.norm"] = [WIDTH]
    for layer in (f"model.layers.{i}" for i in range(layers)):
        shapes |= {f"{layer}.{name}_layernorm": [WIDTH] for name in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{name}_proj": [WIDTH, WIDTH] for name in "qkvo"}
        shapes |= {f"{layer}.mlp.{name}_proj": [MLP_WIDTH, WIDTH] for name in ("gate", "up")}
        shapes[f"{layer}.mlp.down_proj"] = [WIDTH, MLP_WIDTH]

    # In bf16, whose high byte has the sign and most of the exponent: magnitudes from 1/128 to 1/32.
    generator = random.Random(0)
    high_bytes = bytes([0x3C, 0xBC] * 128)
    header, data = {}, bytearray()
    for name, shape in shapes.items():
        values = bytearray(
            generator.randbytes(2 * math.prod(shape)) if len(shape) == 2 else b"\x80\x3f" * WIDTH
        )
        if len(shape) == 2:
            values[1::2] = values[1::2].translate(high_bytes)
        offsets = [len(data), len(data) + len(values)]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        data += values
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_rows(file: Path) -> None:
    lines = (ROOT / "examples" / "home_commands.jsonl").read_text().splitlines()
    texts = [json.loads(line)["messages"][0]["content"] for line in lines]
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--temper", default=ROOT / "build" / "temper")
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--ranks", type=int, nargs="+", default=[1, 2, 4, 8], help="the first is the reference"
    )
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        model, rows, run = (Path(scratch) / name for name in ("model", "rows.jsonl", "run"))
        write_model(model, args.layers)
        write_rows(rows)
        reference: list[float] = []
        for count in args.ranks:
            command = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", count, args.temper, "train"]
            command += [
                model,
                rows,
                "-o",
                run,
                "--device",
                args.device,
                "--rank",
                RANK,
                "--steps",
                args.steps,
            ]
            command += ["--batch-size", 8, "--lr", 5e-5, "--dropout", 0.05, "--eval-every", 0, "--json"]
            start = time.monotonic()
            done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True)
            steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
            losses = [step["loss"] for step in steps] + [json.loads(done.stdout)["valid_loss_after"]]
            reference = reference or losses
            result = {
                "ranks": count,
                "seconds": round(time.monotonic() - start, 1),
                "largest_relative_difference": max(
                    abs(a / b - 1) for a, b in zip(losses, reference, strict=True)
                ),
                "median_exchange_ms": round(
                    1e3 * statistics.median(step.get("exchange_s", 0) for step in steps), 1
                ),
                "losses_then_held_out": [round(loss, 4) for loss in losses],
            }
            print(json.dumps(result), flush=True)
            shutil.rmtree(run)


if __name__ == "__main__":
    main()
