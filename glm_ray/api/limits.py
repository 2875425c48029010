"""What one request may hold. docs/api.md states these; each is well above what agents send."""

MOST_BODY_BYTES = 32 * 2**20
MOST_BRACKETS = 2**20  # opening ones, which bound a body's objects and arrays without parsing it
MOST_MESSAGES = 50_000
MOST_PARALLEL_CALLS = 4096  # and results in a row; GLM-5.3's template takes quadratic time to pair them
MOST_TOOLS = 1024
MOST_SCHEMA_BYTES = 2**20
MOST_GRAMMAR_BYTES = 8 * 2**20
MOST_N = 128
MOST_CHOICES = 1024  # prompts times n
MOST_PROMPT_TOKENS = 2**22  # over all choices
MOST_STOPS = 64
MOST_STOP_CHARACTERS = 1024
MOST_BIASED_TOKENS = 4096
MOST_PROMPT_LOGPROBS = 2**21  # prompt tokens times (1 + alternatives), over all choices
MOST_COUNTED_TOKENS = 2**21  # by the routes that only tokenise
