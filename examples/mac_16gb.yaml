# temper train examples/mac_16gb.yaml
# For an Apple-silicon Mac with 16 GB. It has not run on a Mac: see docs/hardware.md.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
data: home_commands.jsonl # paths are relative to this file
output: ../runs/mac
device: metal

# The GPU shares its memory with everything else that is running.
memory-limit: 8GiB
max-length: 2048

epochs: 2
batch-size: 8
lr: 3e-4
