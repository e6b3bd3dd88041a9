"""Keyword arguments, which are the command line's flags. The program alone checks values and has defaults."""

import difflib
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, get_type_hints

from temper._keywords import NEGATED, ON_OR_OFF, REPEATED, TrainOptions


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
        flag = "--" + name.replace("_", "-")
        negated = "--no" + flag[1:]
        if value is None:
            continue
        if isinstance(value, bool) and name in ON_OR_OFF:
            value = "on" if value else "off"
        if value is False and name in NEGATED:
            flags.append(negated)
            continue
        if (types[name] is bool) != isinstance(value, bool) or isinstance(value, bytes):
            wanted = "True or False" if types[name] is bool else f"no {type(value).__name__}"
            raise TypeError(f"{name} takes {wanted}, got {value!r}")
        if isinstance(value, bool):
            if value and name not in NEGATED:
                flags.append(flag)
            elif kind is TrainOptions:  # to override a job file
                flags.append(f"{negated if name in NEGATED else flag}=false")
        elif is_path(value):
            flags.append(f"{flag}={os.fspath(value)}")
        elif isinstance(value, Mapping) and name == "chat_template_kwargs":
            flags.append(f"{flag}={json.dumps(dict(value))}")
        elif isinstance(value, Mapping):
            flags.append(f"{flag}=" + ",".join(f"{key}={item}" for key, item in value.items()))
        elif isinstance(value, Iterable):
            items = list(map(str, value))
            flags += [f"{flag}={item}" for item in (items if name in REPEATED else [",".join(items)])]
        else:
            flags.append(f"{flag}={value}")
    return flags
