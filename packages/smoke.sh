#!/bin/sh
# smoke.sh TEMPER [LAUNCHER...]: part of check.sh, which provides the files.
set -eu

loss() { "$temper" eval "$1" home_commands.jsonl --json | sed -n 's/^{"loss":\([0-9.]*\),.*/\1/p'; }

temper=$1
shift
rm -rf run merged
"$temper" --version
"$@" "$temper" train model home_commands.jsonl -o run --steps 30 --batch-size 4 --lr 1e-2
"$temper" export run -o merged --format merged
before=$(loss model)
after=$(loss merged)
echo "loss $before before, $after after"
awk -v before="$before" -v after="$after" 'BEGIN { exit !(after + 0 > 0 && after + 0 < 0.8 * before) }'
