"""The tags that GLM writes around its reasoning and its tool calls."""

from typing import Literal

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
KEY, END_KEY = "<arg_key>", "</arg_key>"
VALUE, END_VALUE = "<arg_value>", "</arg_value>"
TAGS = (THINK, END_THINK, CALL, END_CALL, KEY, END_KEY, VALUE, END_VALUE, "<tool_response>", "</tool_response>")

# Where the prompt leaves the model: free to open its thinking, within it, just past it, or within its answer.
Opening = Literal["fresh", "thinking", "answer", "continuing"]
