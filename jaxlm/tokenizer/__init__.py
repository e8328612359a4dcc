"""Tokenizers and chat templates.

`base` is the one class for all tokenizers, and `loading` opens or trains one. A conversation passes through `messages`
(one format), `template` (text) and `chat` (ids and a loss mask).
"""
