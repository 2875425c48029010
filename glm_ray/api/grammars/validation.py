"""Converts and compiles clients' grammars in a process of their own, before any server process does.

A small schema can overflow llguidance's stack, or keep it busy for minutes. compiler_process.py is that process's
program. Its results are cached, since an agent sends the same schemas with every turn.
"""

import hashlib
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, NamedTuple

from glm_ray.api.lru_cache import LruCache

TIMEOUT_S = 20
_PROGRAM = Path(__file__).with_name("compiler_process.py")
_COMPILER_DIED = "it is too deep or too large to compile"
_MAX_CACHE_BYTES = 32 * 2**20
_ENTRY_BYTES = 512  # the key, and the entry's share of the cache's table

_Job = Literal["compile", "convert"]


class _CacheKey(NamedTuple):
    job: _Job
    cache_salt: bytes
    input_digest: bytes


_outputs = LruCache[_CacheKey, bytes](_MAX_CACHE_BYTES, lambda _, output: _ENTRY_BYTES + len(output))
_may_run_compiler = ContextVar("may_run_compiler", default=True)


class NotCachedError(Exception):
    """Within `cached_only`, a grammar was met that the compiler has not seen."""


@contextmanager
def cached_only() -> Iterator[None]:
    """For the event loop, and for threads that must not wait for the compiler."""
    token = _may_run_compiler.set(False)
    try:
        yield
    finally:
        _may_run_compiler.reset(token)


def compile_errors(*sources: str) -> list[str | None]:
    """For each grammar, why it doesn't compile, or None. Raises TimeoutError, which is not cached.

    If one kills the compiler, all after it fail too.
    """
    errors = _results("compile", sources)
    return errors + [_COMPILER_DIED] * (len(sources) - len(errors))


def as_lark(grammar: str, cache_salt: bytes) -> str:
    """Converts a client's grammar, in GBNF or Lark. Raises ValueError with the cause, or TimeoutError.

    The salt only keeps clients apart in the cache, whose quick answer would tell who else has sent this grammar.
    """
    results = _results("convert", (grammar,), cache_salt)
    if not results:
        raise ValueError(_COMPILER_DIED)
    [(lark, error)] = results
    if error:
        raise ValueError(error)
    return str(lark)


def _results(job: _Job, sources: tuple[str, ...], cache_salt: bytes = b"") -> list[Any]:
    """The job's result for each source, as far as the process lived."""
    job_input = json.dumps(sources).encode()
    key = _CacheKey(job, cache_salt, hashlib.sha256(job_input).digest())
    output = _outputs.get(key)
    if output is None:
        output = _run_compiler(job, job_input)
        _outputs.add(key, output)
    return [json.loads(line) for line in output.splitlines()]


def _run_compiler(job: _Job, job_input: bytes) -> bytes:
    if not _may_run_compiler.get():
        raise NotCachedError
    command = [sys.executable, "-P", str(_PROGRAM), job]
    try:
        process = subprocess.run(command, input=job_input, capture_output=True, timeout=TIMEOUT_S, check=False)
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    if process.returncode > 0:  # A negative code is a signal, which is how a grammar kills the process.
        raise RuntimeError(f"the grammar compiler did not start: {process.stderr[-500:]!r}")
    return process.stdout
