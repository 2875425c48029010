"""The tags that GLM writes around its reasoning and its tool calls."""

from typing import Literal

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
KEY, END_KEY = "<arg_key>", "</arg_key>"
VALUE, END_VALUE = "<arg_value>", "</arg_value>"
TAGS = (THINK, END_THINK, CALL, END_CALL, KEY, END_KEY, VALUE, END_VALUE, "<tool_response>", "</tool_response>")

# Where the prompt leaves the model, and so what its output opens with.
Opening = Literal[
    "fresh",  # The model may write <think>, or answer at once.
    "thinking",  # The prompt has opened the reasoning.
    "answer",  # The prompt has closed the reasoning, and the answer is next.
    "continuing",  # The output goes on with an answer that has begun, or with a completion's prompt.
]
