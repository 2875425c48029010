"""Answers a command line of vLLM's or SGLang's: what becomes of each flag, and the line that does the same here."""

import json
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from glm_ray.config.foreign_keys import RULES, Advice, advice_for, respelt

_CHOOSE_THE_MODE = {"mode", "kv_transfer_config", "disaggregation_mode", "prefill", "decode"}


@dataclass
class _Flag:
    name: str  # as it was typed, with no value
    key: str
    value: Any
    words: list[str] = field(default_factory=list)  # all of it, if it is one of ours


def is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))


def values_at(words: list[str], start: int) -> list[str]:
    """The words from there to the next flag."""
    end = next((index for index in range(start, len(words)) if is_flag(words[index])), len(words))
    return words[start:end]


def _as_words(key: str, value: Any) -> list[str]:
    name = key.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    return [f"--{name}", value if isinstance(value, str) else json.dumps(value)]


def _read_foreign(word: str, following: list[str], ours: Collection[str]) -> tuple[_Flag, int]:
    """The flag, and how many of the words that follow are its own. An unknown one takes all, as they may be secret."""
    name, equals, attached = word.partition("=")
    key = name.lstrip("-").replace("-", "_")
    if key.startswith("no_") and (negated := respelt(key[3:], ours)) in RULES:
        return _Flag(name, negated, False), 0
    key = respelt(key, ours)
    takes = RULES[key].values if key in RULES else "many"
    if takes == "none":
        # A number too: vLLM's -ep is a switch, but SGLang's --ep has a size.
        is_spelt_out = not equals and bool(following and re.fullmatch(r"true|false|\d+", following[0], re.IGNORECASE))
        return _Flag(name, key, following[0] if is_spelt_out else attached), int(is_spelt_out)
    if equals or not following:
        return _Flag(name, key, attached), 0
    return _Flag(name, key, following[0]), 1 if takes == "one" else len(following)


def _read(words: list[str], options: Mapping[str, bool]) -> tuple[list[str], list[_Flag]]:
    """The words that are no flag's, and the flags."""
    arguments, flags, index = [], [], 0
    ours = [name.lstrip("-").replace("-", "_") for name in options]
    while index < len(words):
        word = words[index]
        name, equals, attached = word.partition("=")
        if name in options:
            own_words = words[index : index + (2 if options[name] and not equals else 1)]
            flags.append(_Flag(name, name[2:].replace("-", "_"), attached or own_words[-1], own_words))
            index += len(own_words)
        elif is_flag(word):
            flag, num_values = _read_foreign(word, values_at(words, index + 1), ours)
            flags.append(flag)
            index += 1 + num_values
        else:
            arguments.append(word)
            index += 1
    return arguments, flags


def _advice_on_unknown(flag: _Flag, known: Collection[str]) -> Advice:
    """Only a slip of the fingers gets a guess: a flag of theirs that merely looks like ours means something else."""
    nearest = get_close_matches(flag.name, known, 1, cutoff=0.85)
    return Advice(note=f"unknown (the nearest is {nearest[0]})" if nearest else "unknown, and left out below")


def answer(command: str, words: list[str], options: Mapping[str, bool]) -> str | None:
    """None if no flag is theirs. `options` has the command's own flags, and whether each takes a value."""
    positionals, flags = _read(words, options)
    if "--help" in words or not any(advice_for(flag.key, flag.value) for flag in flags):
        return None
    kept, lines = [], []
    settings: dict[str, Any] = {}
    for flag in flags:
        advice = advice_for(flag.key, flag.value)
        if flag.words and not advice:
            kept.append(flag)
            continue
        advice = advice or _advice_on_unknown(flag, options)
        settings |= advice.settings
        lines.append(f"  {flag.name}: {advice.text(lambda key, value: shlex.join(_as_words(key, value)))}")
    keys = settings.keys() | {flag.key for flag in flags}
    names_a_file = any(word.lower().endswith((".yaml", ".yml")) for word in positionals)
    if keys & {"tensor_parallel_size", "pipeline_parallel_size"} and not names_a_file and not keys & _CHOOSE_THE_MODE:
        settings["mode"] = "colocated"
        lines.append("  --mode colocated is added: theirs is one pool, and two would take twice the GPUs")
    arguments = positionals + [word for flag in kept if flag.key not in settings for word in flag.words]
    for key, value in settings.items():
        arguments += _as_words(key, value)
    return "\n".join(
        [
            "Some of these flags are vLLM's or SGLang's. docs/from-vllm.md says more.",
            *lines,
            f"With those changes:\n  {command} {shlex.join(arguments)}",
        ]
    )
