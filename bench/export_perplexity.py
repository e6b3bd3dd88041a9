"""llama.cpp's perplexity of Temper's GGUF exports, beside that of llama-quantize's files."""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), check=True, capture_output=True, errors="replace")
    return done.stdout + done.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--types", nargs="+", default=["q4_k_m"])
    parser.add_argument("--chunks", type=int, default=16, help="of 512 tokens")
    parser.add_argument("--temper", type=Path, default=Path("build/temper"))
    parser.add_argument("--llama-cpp", type=Path, default=Path("build/llama.cpp"))
    options = parser.parse_args()
    programs = options.llama_cpp / "bin"

    def report(name: str, file: Path) -> None:
        chunks = ["-c", "512", "--chunks", options.chunks]
        text = run(programs / "llama-perplexity", "-m", file, "-f", options.text, *chunks)
        [perplexity] = re.findall(r"Final estimate: PPL = ([\d.]+)", text)
        print(f"{name:24}{file.stat().st_size / 2**20:9.1f} MiB  {perplexity}", flush=True)

    with tempfile.TemporaryDirectory() as folder:

        def export(kind: str) -> Path:
            file = Path(folder) / f"{kind}.gguf"
            flags = ["--format", "gguf", "--type", kind, "--no-check"]
            run(options.temper, "export", options.model, "-o", file, *flags)
            return file

        whole, theirs = export("f16"), Path(folder) / "theirs.gguf"
        report("f16", whole)
        for kind in options.types:
            report(f"{kind}, Temper", export(kind))
            run(programs / "llama-quantize", whole, theirs, kind)
            report(f"{kind}, llama-quantize", theirs)


if __name__ == "__main__":
    main()
