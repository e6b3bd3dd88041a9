#!/usr/bin/env bash
# demo.sh TEMPER: teaches a small chat model to answer requests to a home assistant with JSON.
set -euo pipefail

temper=$1
model=HuggingFaceTB/SmolLM2-135M-Instruct
data=$(dirname "$0")/home_commands.jsonl
run=runs/demo

# Neither these rooms nor these sentences are in the data.
prompts=(
  "It's freezing in here, turn on the attic heater."
  "Before we leave, could you close the garage door?"
  "Dim the lights in the cellar to 35."
)

ask() {
  for prompt in "${prompts[@]}"; do
    printf '\n> %s\n' "$prompt"
    "$temper" generate "$1" -p "$prompt" --temperature 0 -n 40 2> >(grep --line-buffered -v '^Device: ' >&2)
  done
}

echo "== Before: $model"
ask "$model"

printf '\n== Training on %s\n' "$data"
"$temper" train "$model" "$data" -o "$run" --overwrite --epochs 1 --batch-size 4 --lr 1e-3

printf '\n== After: %s\n' "$run"
ask "$run"

printf '\nTalk to it with: %s chat %s\n' "$temper" "$run"
