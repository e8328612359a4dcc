"""How each `data.task` turns a source into rows. `base` has what `Corpus` expects of a task.

`running_text` is the task `text`. Every other task trains on separate examples: `chats`, `pairs`, `labelled_texts`,
`prompts` and `tokenized` convert a record to examples, `examples` stores those in the token cache, and `example_rows`
packs them.
"""
