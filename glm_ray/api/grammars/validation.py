"""Converts and compiles clients' grammars in a process of their own, before any server process does.

A small schema can overflow llguidance's stack, or keep it busy for minutes. This file is also that process's
program, so it imports nothing of glm-ray.
"""

import hashlib
import json
import re
import resource
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

TIMEOUT_S = 20
_STACK_BYTES = 4 * 2**20  # a replica compiles on a larger one
_MEMORY_BYTES = 2 * 2**30
_DIED = "it is too deep or too large to compile"
_MAX_REMEMBERED, _MAX_REMEMBERED_BYTES = 1024, 32 * 2**20

_outputs = OrderedDict[tuple[str, bytes, bytes], bytes]()  # of trials, the least recently used first
_lock = threading.Lock()
_may_run = ContextVar("may_run", default=True)

_GBNF_RULE = r"(?m)^[ \t]*+[\w-]++\s*+::="
_GBNF_PIECE = r'"(?:\\.|[^"\\])*+"|\[(?:\\.|[^]\\])*+]|(?:\s|#.*+)++\|?'  # a string, a class, or blanks and comments


class NotCachedError(Exception):
    """Within `cached_only`, a grammar is new."""


@contextmanager
def cached_only() -> Iterator[None]:
    """For threads that must not wait for a trial."""
    token = _may_run.set(False)
    try:
        yield
    finally:
        _may_run.reset(token)


def compile_errors(*sources: str) -> list[str | None]:
    """Why each doesn't compile, or None. Raises TimeoutError, which is not remembered."""
    found = _results("compile", sources)
    return found + [_DIED] * (len(sources) - len(found))


def as_lark(grammar: str, cache_salt: bytes) -> str:
    """A client's grammar, in GBNF or Lark. Raises ValueError with the cause, or TimeoutError.

    The salt only parts the cache, whose quick answer would tell who else has sent this grammar.
    """
    [(lark, fault)] = _results("convert", (grammar,), cache_salt) or [("", _DIED)]
    if fault:
        raise ValueError(fault)
    return str(lark)


def _results(job: str, sources: tuple[str, ...], salt: bytes = b"") -> list[Any]:
    """The job's result for each source, as far as the process lived. An agent sends the same with every turn."""
    given = json.dumps(sources).encode()
    key = job, salt, hashlib.sha256(given).digest()
    with _lock:
        if (output := _outputs.get(key)) is not None:
            _outputs.move_to_end(key)
    if output is None:
        output = _run(job, given)
        with _lock:
            _outputs[key] = output
            while len(_outputs) > _MAX_REMEMBERED or sum(map(len, _outputs.values())) > _MAX_REMEMBERED_BYTES:
                _outputs.popitem(last=False)
    return [json.loads(line) for line in output.splitlines()]


def _run(job: str, given: bytes) -> bytes:
    if not _may_run.get():
        raise NotCachedError
    command = [sys.executable, "-P", __file__, job]
    try:
        trial = subprocess.run(command, input=given, capture_output=True, timeout=TIMEOUT_S, check=False)
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    if trial.returncode > 0:
        raise RuntimeError(f"the grammar compiler did not start: {trial.stderr[-500:]!r}")
    return trial.stdout


@cache
def _tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def _matcher(source: str) -> LLMatcher:
    source = re.sub(r"<\[[\d,]+\]>", "<[256]>", source)  # an id that this tokenizer has
    return LLMatcher(_tokenizer(), source, log_level=0, limits=LLParserLimits(verbose_errors=False))


def _cause(matcher: LLMatcher) -> str | None:
    first, *rest = matcher.get_error().split("\n")
    if "symbols.len()" in first:
        return "it has too many parts"
    details = [line.removeprefix("error:") for line in rest if line.startswith("error:")]  # of a regex
    return first.split("): ", 1)[-1].partition("; following special")[0][:300] + "".join(details)[:300] or None


def _compile(source: str) -> str | None:
    return _cause(_matcher(source))


def _respelt_escape(escape: re.Match[str]) -> str:
    if escape[0][1] not in "xuU":
        return escape[0]
    character = chr(int(escape[0][2:], 16))
    return f"\\x{ord(character):02x}" if character.isascii() else character


def _respelt(piece: re.Match[str]) -> str:
    """llguidance's converter garbles \\u escapes, and knows no rule that goes on in a line that begins with a bar."""
    if piece[0][0] in '"[':
        return re.sub(r"\\(?:x\w{2}|u\w{4}|U\w{8}|.)", _respelt_escape, piece[0])
    blanks = re.sub("#.*", "", piece[0])
    return " |" if blanks.endswith("|") else blanks


def _from_gbnf(grammar: str) -> str:
    """GBNF has no lexer, and Lark's is greedy. A grammar without recursion can be one terminal, which is exact."""
    lark = gbnf_to_lark(re.sub(_GBNF_PIECE, _respelt, grammar))
    whole = re.sub(r"(?m)^start:", "start: WHOLE-ANSWER\nWHOLE-ANSWER:", lark, count=1)
    return lark if _compile(whole) else whole


def _convert(grammar: str) -> tuple[str, str | None]:
    try:
        lark = _from_gbnf(grammar) if re.search(_GBNF_RULE, grammar) else grammar
    except Exception as error:  # the converter raises no narrower class
        return "", str(error)[:300]
    matcher = _matcher(lark)
    # Speculation takes tokens back, which a grammar with `stop` or `max_tokens` can't do.
    if (token_id := matcher.compute_logit_bias().find(200)) >= 0:
        matcher.consume_token(token_id)
        matcher.rollback(1)
    return lark, _cause(matcher)


def _work(job: str, sources: list[str]) -> None:
    for source in sources:
        print(json.dumps(_convert(source) if job == "convert" else _compile(source)), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_work, args=[sys.argv[1], json.load(sys.stdin)]).start()
