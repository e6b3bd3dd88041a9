"""Keyword arguments, which are the command line's flags. The program alone checks values and has defaults."""

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, get_type_hints

StrPath = str | os.PathLike[str]
Data = StrPath | Iterable[Mapping[str, Any]]


class ModelOptions(TypedDict, total=False):
    adapter: StrPath
    system: str | Literal[False]
    thinking: bool | Literal["on", "off"]
    chat_template: StrPath
    special_tokens: str | Sequence[str]
    quantize: Literal["none", "nf4", "int8"]
    memory_limit: str
    device: str
    threads: int
    portable: bool
    allow_cpu_fallback: bool


class DataOptions(ModelOptions, total=False):
    max_length: int
    columns: Mapping[str, str]
    text_rows: Literal["file", "paragraph", "line"]
    skip_bad_rows: bool
    encoding: str


class LoadOptions(ModelOptions, total=False):
    context: int


class SamplingOptions(TypedDict, total=False):
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float


class GenerateOptions(SamplingOptions, total=False):
    system: str
    raw: bool
    max_tokens: int
    stop: str | Sequence[str]
    seed: int


class EvaluateOptions(DataOptions, total=False):
    micro_batch_tokens: int


class ExportOptions(DataOptions, SamplingOptions, total=False):
    type: str
    context: int
    overwrite: bool
    valid: Data
    check: bool


class ImageOptions(TypedDict, total=False):
    resolution: int | Sequence[int]
    trigger: str
    default_caption: str
    caption_ext: str
    caption_column: str
    folder_names: bool
    skip_text_lora: bool
    caption_dropout: float
    repeats: int
    flip_x: bool
    flip_y: bool
    timesteps: Literal["sigmoid", "linear", "shift", "weighted"]
    helper_adapter: StrPath
    only_modules: Sequence[str]
    skip_modules: Sequence[str]
    ema: float
    train_guidance: float
    sample_prompt: str | Sequence[str]
    sample_every: int
    skip_first_sample: bool
    sample_size: int | str
    sample_steps: int
    sample_guidance: float
    sample_seed: int
    walk_seed: bool
    negative_prompt: str


class TrainOptions(EvaluateOptions, ImageOptions, total=False):
    overwrite: bool
    resume: bool
    save_every: int
    steps: int
    epochs: int
    batch_size: int
    valid: float | Data
    eval_every: int
    shuffle: bool
    seed: int
    rank: int
    alpha: float
    rslora: bool
    dropout: float
    target_modules: Sequence[str]
    train_embeddings: bool
    allow_untrained_tokens: bool
    allow_cut_rows: bool
    lr: float
    warmup: int
    schedule: Literal["cosine", "linear", "constant"]
    weight_decay: float
    max_grad_norm: float
    recompute: Literal["auto", "none", "full"]
    optimizer: Literal["adamw", "adamw8bit"]


NEGATED = {"shuffle", "check", "folder_names"}  # the flag is --no-NAME
WORDED = {
    ("system", False): "--no-system",
    ("thinking", True): "--thinking=on",
    ("thinking", False): "--thinking=off",
}
REPEATED = {"stop", "sample_prompt"}  # other lists are joined with commas


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def check_names(options: Mapping[str, object], kind: type) -> None:
    for name in options.keys() - kind.__annotations__.keys():
        nearest = difflib.get_close_matches(name, kind.__annotations__, n=1, cutoff=0.7)
        hint = f"the nearest is '{nearest[0]}'" if nearest else f"there are {', '.join(kind.__annotations__)}"
        raise TypeError(f"unknown option '{name}'; {hint}")


def flags_of(options: Mapping[str, Any], kind: type) -> list[str]:
    """None stands for the default."""
    check_names(options, kind)
    types = get_type_hints(kind)
    flags = []
    for name, value in options.items():
        flag = ("--no-" if name in NEGATED else "--") + name.replace("_", "-")
        if value is None:
            continue
        if isinstance(value, bool) and (name, value) in WORDED:
            flags.append(WORDED[name, value])
            continue
        if (types[name] is bool) != isinstance(value, bool) or isinstance(value, bytes):
            wanted = "True or False" if types[name] is bool else f"no {type(value).__name__}"
            raise TypeError(f"{name} takes {wanted}, got {value!r}")
        if isinstance(value, bool):
            if value != (name in NEGATED):
                flags.append(flag)
            elif kind is TrainOptions:  # to override a job file
                flags.append(f"{flag}=false")
        elif is_path(value):
            flags.append(f"{flag}={os.fspath(value)}")
        elif isinstance(value, Mapping):
            flags.append(f"{flag}=" + ",".join(f"{key}={item}" for key, item in value.items()))
        elif isinstance(value, Iterable):
            items = list(map(str, value))
            flags += [f"{flag}={item}" for item in (items if name in REPEATED else [",".join(items)])]
        else:
            flags.append(f"{flag}={value}")
    return flags
