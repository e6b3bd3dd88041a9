"""Time llama.cpp and Temper in turn on one GGUF file, on the CPU, and print their speeds and the ratios.

    python bench/llama_cpp.py MODEL.gguf [--llama-bench PATH] [--temper PATH] [--threads N]

Use a llama.cpp with kernels for this processor, such as Debian's: conda-forge's has no AVX. Both programs
decode after a prompt of the same length, and llama.cpp gets the better of its two kinds of attention.
"""

import argparse
import json
import statistics
import subprocess
from typing import Any


def output_of(*command: object) -> Any:
    return json.loads(subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout)


def llama_cpp_speeds(args: argparse.Namespace) -> dict[str, float]:
    def best(*work: object) -> float:
        common = ["-m", args.model, "-t", args.threads, "-ngl", 0, "-fa", "0,1", "-r", 1, "-o", "json"]
        return max(float(run["avg_ts"]) for run in output_of(args.llama_bench, *common, *work))

    return {
        "prompt": best("-p", args.prompt, "-n", 0),
        "decode": best("-p", 0, "-n", args.tokens, "-d", args.prompt),
    }


def temper_speeds(args: argparse.Namespace) -> dict[str, float]:
    work = ["--batch", 1, "--seq", args.prompt, "-n", args.tokens, "--warmup", 1, "--steps", 1]
    device = ["--device", "cpu", "--threads", args.threads]
    result = output_of(args.temper, "bench", "generate", args.model, *work, *device, "--json")
    return {"prompt": result["prompt_tokens_per_s"], "decode": result["tokens_per_s"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--llama-bench", default="llama-bench")
    parser.add_argument("--temper", default="build/temper")
    for name, default in [("threads", 2), ("prompt", 512), ("tokens", 64), ("rounds", 3)]:
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()

    rounds = [(llama_cpp_speeds(args), temper_speeds(args)) for _ in range(args.rounds)]
    print("Median tokens/s  llama.cpp     Temper  ratio  (of each round)")
    for work in ["prompt", "decode"]:
        theirs, ours = (statistics.median(pair[side][work] for pair in rounds) for side in [0, 1])
        each = " ".join(f"{pair[1][work] / pair[0][work]:.2f}" for pair in rounds)
        print(f"{work:15} {theirs:10.1f} {ours:10.1f} {ours / theirs:6.2f}  ({each})")


if __name__ == "__main__":
    main()
