"""What one request, and one ingress, may hold. docs/limits.md states these; each is well above what agents send."""

MAX_BODY_BYTES = 32 * 2**20

# Parsing, validating or printing JSON is one call, during which no stream moves. These three keep each such call short.
MAX_VALUES = 2**18  # apart from token ids
MAX_BRACKETS = 2**20  # opening ones, in strings too: those may hold a call's arguments
MAX_DIGITS = 400  # in a row; the largest float has 309

MAX_MESSAGES = 50_000
MAX_PARALLEL_CALLS = 4096  # and results in a row; GLM-5.3's template takes quadratic time to pair them
MAX_TOOLS = 1024
MAX_TOOL_CHANGES = 2**17  # tools that a history adds, restores or withdraws, each time that it does
MAX_SCHEMA_BYTES = 2**20
MAX_GRAMMAR_BYTES = 8 * 2**20
MAX_GRAMMARS_BYTES = 32 * 2**20  # over all choices, each of which is submitted with its own copy
MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_PROMPT_TOKENS = 2**22  # over all choices
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_BIASED_TOKENS = 4096
MAX_PROMPT_LOGPROBS = 2**21  # prompt tokens times (1 + top log-probabilities), over all choices
MAX_OUTPUT_LOGPROBS = 2**21  # the same of the output, or its token ids, in a reply that is not streamed
MAX_COUNTED_TOKENS = 2**21  # by the routes that only tokenise
MAX_DECODED_BYTES = 32 * 2**20  # of the text of the tokens that a reply repeats, over all choices
MAX_ECHOED_BYTES = 8 * 2**20  # of the fields that a reply of Responses repeats

MAX_IMAGES = 1024  # in one prompt. Past that, the oldest are left out,
IMAGES_DROPPED_AT_ONCE = 256  # and so many at a time, since each such change costs the cached prefix.
MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 52_000_000  # A phone's 50-megapixel photograph has a little more than its name says.
MAX_WEBP_PIXELS = 17_000_000  # Pillow holds the GIL while it copies a whole frame, and that pauses every stream.
MAX_IMAGE_SIDE_PIXELS = 65_535  # Pillow keeps tables for each row and column.
MAX_JPEG_SCANS = 1024  # Each is a pass over all pixels, and can be a few bytes long. Encoders write about ten.
MAX_PNG_METADATA_BYTES = 16 * 2**20  # of one compressed text or colour profile, once it is expanded
MAX_FETCH_S = 20.0  # for all of a request's URLs

MAX_BYTES_IN_FLIGHT = 2**30  # of all bodies at one ingress
# A body is accepted only while so many times its size is free, so that large bodies always leave room for small ones.
ROOM_PER_BODY_BYTE = 24
# From here up, bodies are worked on one at a time, and count as in flight until their reply ends.
HUGE_BODY_BYTES = 2 * 2**20
SLOWEST_BODY_BYTES_PER_S = 16 * 2**10
MAX_BODY_LAG_S = 30.0  # behind that pace
