"""The HTTP API and its protocols, which need neither Ray nor torch.

A request is read in `http/` and parsed in `protocols/`. Its conversation becomes a prompt in `chat/` and
`tokenization/`, with `images/`, and its schemas a grammar in `grammars/`. The result is a `Generation`, whose choices
`client.py` submits to the engine. `generation.py` and `parsing/` turn the tokens that come back into pieces of a reply.
"""
