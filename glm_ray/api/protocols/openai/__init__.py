"""OpenAI's completions, chat and Responses APIs."""
