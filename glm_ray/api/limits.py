"""What one request, and one ingress, may hold. docs/limits.md states these; each is well above what agents send."""

MOST_BODY_BYTES = 32 * 2**20
# Parsing, validating or printing JSON is one call, during which no stream moves. These keep each such call short.
MOST_VALUES = 2**18  # apart from token ids
MOST_BRACKETS = 2**20  # opening ones, in strings too: those may hold a call's arguments
MOST_DIGITS = 400  # in a row; the largest float has 309
MOST_MESSAGES = 50_000
MOST_PARALLEL_CALLS = 4096  # and results in a row; GLM-5.3's template takes quadratic time to pair them
MOST_TOOLS = 1024
MOST_TOOL_CHANGES = 2**17  # tools that a history adds, restores or withdraws, each time that it does
MOST_SCHEMA_BYTES = 2**20
MOST_GRAMMAR_BYTES = 8 * 2**20
MOST_GRAMMARS_BYTES = 32 * 2**20  # over all choices, each of which is submitted with its own copy
MOST_N = 128
MOST_CHOICES = 1024  # prompts times n
MOST_PROMPT_TOKENS = 2**22  # over all choices
MOST_STOPS = 64
MOST_STOP_CHARACTERS = 1024
MOST_BIASED_TOKENS = 4096
MOST_PROMPT_LOGPROBS = 2**21  # prompt tokens times (1 + alternatives), over all choices
MOST_OUTPUT_LOGPROBS = 2**21  # the same of the output, or its token ids, in a reply that is not streamed
MOST_COUNTED_TOKENS = 2**21  # by the routes that only tokenise
MOST_SPELT_BYTES = 32 * 2**20  # of the tokens that a reply repeats, over all choices
MOST_ECHOED_BYTES = 8 * 2**20  # of the fields that a reply of Responses repeats

MOST_BYTES_IN_FLIGHT = 2**30  # of all bodies at one ingress
ROOM_PER_BODY_BYTE = 24  # a body is taken only while so many times its size is free, so large ones leave room for small
HUGE_BODY_BYTES = 2 * 2**20  # from here up, bodies are worked on one at a time, and stay in flight until the reply ends
SLOWEST_BODY_BYTES_PER_S = 16 * 2**10
MOST_BODY_LAG_S = 30.0  # behind that pace
