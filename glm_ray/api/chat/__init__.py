"""From a conversation and its tools to the text of a prompt."""
