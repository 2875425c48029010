"""The program that validation.py runs: python compiler_process.py compile|convert

It reads a JSON list of grammars, and prints a line of JSON for each as soon as that one is done. It imports nothing of
glm-ray, so that it starts quickly.
"""

import json
import re
import resource
import sys
import threading
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

_STACK_BYTES = 4 * 2**20  # A replica compiles on a larger one, so what passes here is safe there.
_MEMORY_BYTES = 2 * 2**30
_MAX_ERROR_CHARACTERS = 300
_ALLOWED_TOKEN_BIAS = 200  # in llguidance's `compute_logit_bias`

_GBNF_RULE = r"(?m)^[ \t]*+[\w-]++\s*+::="
# A string, a character class, or whitespace and comments with the bar that may come after them.
_GBNF_LEXEME = r'"(?:\\.|[^"\\])*+"|\[(?:\\.|[^]\\])*+]|(?:\s|#.*+)++\|?'


@cache
def _tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def _matcher(source: str) -> LLMatcher:
    source = re.sub(r"<\[[\d,]+\]>", "<[256]>", source)  # The model's token ids become one that this tokenizer has.
    return LLMatcher(_tokenizer(), source, log_level=0, limits=LLParserLimits(verbose_errors=False))


def _error_of(matcher: LLMatcher) -> str | None:
    """The part of llguidance's message that says something to a client."""
    first_line, *other_lines = matcher.get_error().split("\n")
    if "symbols.len()" in first_line:
        return "it has too many parts"
    summary = first_line.split("): ", 1)[-1].partition("; following special")[0]
    regex_details = "".join(line.removeprefix("error:") for line in other_lines if line.startswith("error:"))
    return summary[:_MAX_ERROR_CHARACTERS] + regex_details[:_MAX_ERROR_CHARACTERS] or None


def _compile_error(source: str) -> str | None:
    return _error_of(_matcher(source))


def _rewrite_escape(match: re.Match[str]) -> str:
    escape = match[0]
    if escape[1] not in "xuU":
        return escape
    character = chr(int(escape[2:], 16))
    return f"\\x{ord(character):02x}" if character.isascii() else character


def _rewrite_lexeme(match: re.Match[str]) -> str:
    """llguidance's converter garbles \\u escapes, and knows no rule that goes on in a line that begins with a bar."""
    lexeme = match[0]
    if lexeme.startswith(('"', "[")):
        return re.sub(r"\\(?:x\w{2}|u\w{4}|U\w{8}|.)", _rewrite_escape, lexeme)
    without_comments = re.sub("#.*", "", lexeme)
    return " |" if without_comments.endswith("|") else without_comments


def _from_gbnf(grammar: str) -> str:
    """GBNF has no lexer, and Lark's is greedy. A grammar without recursion can be one terminal, which is exact."""
    lark = gbnf_to_lark(re.sub(_GBNF_LEXEME, _rewrite_lexeme, grammar))
    as_one_terminal = re.sub(r"(?m)^start:", "start: WHOLE-ANSWER\nWHOLE-ANSWER:", lark, count=1)
    return lark if _compile_error(as_one_terminal) else as_one_terminal


def _convert(grammar: str) -> tuple[str, str | None]:
    """The grammar in Lark, and why it can't be used, or None."""
    try:
        lark = _from_gbnf(grammar) if re.search(_GBNF_RULE, grammar) else grammar
    except Exception as error:  # The converter raises no narrower class.
        return "", str(error)[:_MAX_ERROR_CHARACTERS]
    matcher = _matcher(lark)
    # Speculative decoding takes tokens back, which a grammar with `stop` or `max_tokens` can't do.
    allowed_token_id = matcher.compute_logit_bias().find(_ALLOWED_TOKEN_BIAS)
    if allowed_token_id >= 0:
        matcher.consume_token(allowed_token_id)
        matcher.rollback(1)
    return lark, _error_of(matcher)


def result_line(job: str, source: str) -> str:
    return json.dumps(_convert(source) if job == "convert" else _compile_error(source))


def _run(job: str, sources: list[str]) -> None:
    for source in sources:
        print(result_line(job, source), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)  # Only a new thread can be given a stack of a chosen size.
    threading.Thread(target=_run, args=[sys.argv[1], json.load(sys.stdin)]).start()
