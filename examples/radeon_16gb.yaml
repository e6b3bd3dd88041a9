# temper train examples/radeon_16gb.yaml
# QLoRA of an 8B model, for a Radeon with 16 GB. It has not run on an AMD GPU: see docs/hardware.md.
model: meta-llama/Llama-3.1-8B-Instruct # gated: accept its licence, and set HF_TOKEN
data: home_commands.jsonl # paths are relative to this file
output: ../runs/radeon
device: rocm

# In 16 bits, the weights alone would fill the card.
quantize: nf4
optimizer: adamw8bit
memory-limit: 14GiB
max-length: 2048

epochs: 2
batch-size: 8
lr: 2e-4
