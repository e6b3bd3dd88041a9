"""Write a checkpoint of random weights, for timing what needs files: loading, and `temper train`.

python bench/random_model.py CONFIG.json TOKENIZER_FOLDER OUTPUT_FOLDER
"""

import argparse
import shutil
from pathlib import Path

import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["config", "tokenizer", "output"]:
        parser.add_argument(name, type=Path)
    args = parser.parse_args()

    config = transformers.AutoConfig.from_pretrained(args.config)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(args.output)
    (args.output / "generation_config.json").unlink()  # its stop tokens are another tokenizer's
    for file in args.tokenizer.glob("tokenizer*.json"):
        shutil.copy(file, args.output)


if __name__ == "__main__":
    main()
