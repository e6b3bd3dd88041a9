# temper train examples/cpu.yaml
# A small model on any CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: home_commands.jsonl # paths are relative to this file
output: ../runs/cpu
device: cpu

epochs: 1
batch-size: 4
lr: 1e-3
