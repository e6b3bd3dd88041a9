"""Fine-tunes and runs models on an Apple, AMD or NVIDIA GPU, or on a CPU.

run = temper.train("HuggingFaceTB/SmolLM2-135M-Instruct", "chats.jsonl", "runs/chats")
with temper.load(run) as model:
    print(model.generate("Hello").text)
"""

from importlib import metadata as _metadata

from temper._errors import Error, Stop, UsageError
from temper._jobs import devices, evaluate, export, train
from temper._model import Model, load
from temper._results import Answer, Device, Evaluation, Export, Run, Step

__version__ = _metadata.version("temper")

__all__ = [
    "Answer",
    "Device",
    "Error",
    "Evaluation",
    "Export",
    "Model",
    "Run",
    "Step",
    "Stop",
    "UsageError",
    "devices",
    "evaluate",
    "export",
    "load",
    "train",
]
