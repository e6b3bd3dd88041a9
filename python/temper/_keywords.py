"""Each call's keywords, which scripts/write_options.py writes from the table of options."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

StrPath = str | os.PathLike[str]
Data = StrPath | Iterable[Mapping[str, Any]]

NEGATED = {"check", "folder_names", "share_prefixes", "shuffle", "system"}
ON_OR_OFF = {"thinking"}
REPEATED = {"sample_prompt", "stop"}


class TrainOptions(TypedDict, total=False):
    overwrite: bool
    resume: bool
    save_every: int
    epochs: int
    steps: int
    lr: float
    batch_size: int
    warmup: int
    schedule: Literal["cosine", "linear", "constant"]
    valid: float | Data
    eval_every: int
    shuffle: bool
    seed: int
    weight_decay: float
    max_grad_norm: float
    rank: int
    alpha: float
    rslora: bool
    dropout: float
    target_modules: str | Sequence[str]
    train_embeddings: bool
    adapter: StrPath
    max_length: int
    allow_cut_rows: bool
    allow_untrained_tokens: bool
    columns: Mapping[str, str]
    text_rows: Literal["file", "paragraph", "line"]
    encoding: str
    skip_bad_rows: bool
    system: str | Literal[False]
    thinking: bool | Literal["on", "off"]
    chat_template_kwargs: str | Mapping[str, Any]
    chat_template: StrPath
    special_tokens: str | Sequence[str]
    quantize: Literal["none", "nf4", "int8"]
    memory_limit: str
    micro_batch_tokens: int
    share_prefixes: bool
    recompute: Literal["auto", "none", "full"]
    optimizer: Literal["adamw", "adamw8bit"]
    precision: Literal["bf16", "fp8"]
    device: str
    threads: int
    portable: bool
    allow_cpu_fallback: bool
    resolution: int | Sequence[int]
    default_caption: str
    caption_ext: str
    caption_column: str
    folder_names: bool
    caption_dropout: float
    repeats: int
    flip_x: bool
    flip_y: bool
    trigger: str
    timesteps: Literal["sigmoid", "linear", "shift", "weighted"]
    helper_adapter: StrPath
    skip_text_lora: bool
    only_modules: str | Sequence[str]
    skip_modules: str | Sequence[str]
    ema: float
    train_guidance: float
    sample_prompt: str | Sequence[str]
    sample_every: int
    skip_first_sample: bool
    sample_size: int | str
    sample_steps: int
    sample_guidance: float
    negative_prompt: str
    sample_seed: int
    walk_seed: bool


class EvaluateOptions(TypedDict, total=False):
    max_length: int
    columns: Mapping[str, str]
    text_rows: Literal["file", "paragraph", "line"]
    encoding: str
    skip_bad_rows: bool
    system: str | Literal[False]
    thinking: bool | Literal["on", "off"]
    chat_template_kwargs: str | Mapping[str, Any]
    chat_template: StrPath
    special_tokens: str | Sequence[str]
    quantize: Literal["none", "nf4", "int8"]
    memory_limit: str
    micro_batch_tokens: int
    share_prefixes: bool
    device: str
    threads: int
    portable: bool
    allow_cpu_fallback: bool
    adapter: StrPath


class ExportOptions(TypedDict, total=False):
    columns: Mapping[str, str]
    text_rows: Literal["file", "paragraph", "line"]
    encoding: str
    skip_bad_rows: bool
    system: str | Literal[False]
    thinking: bool | Literal["on", "off"]
    chat_template_kwargs: str | Mapping[str, Any]
    chat_template: StrPath
    special_tokens: str | Sequence[str]
    memory_limit: str
    device: str
    threads: int
    portable: bool
    allow_cpu_fallback: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    adapter: StrPath
    type: str
    context: int
    overwrite: bool
    check: bool
    valid: Data
    max_length: int
    quantize: Literal["none", "nf4", "int8"]


class LoadOptions(TypedDict, total=False):
    system: str | Literal[False]
    thinking: bool | Literal["on", "off"]
    chat_template_kwargs: str | Mapping[str, Any]
    chat_template: StrPath
    special_tokens: str | Sequence[str]
    quantize: Literal["none", "nf4", "int8"]
    memory_limit: str
    precision: Literal["bf16", "fp8"]
    device: str
    threads: int
    portable: bool
    allow_cpu_fallback: bool
    adapter: StrPath
    context: int


class GenerateOptions(TypedDict, total=False):
    raw: bool
    max_tokens: int
    stop: str | Sequence[str]
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    system: str
