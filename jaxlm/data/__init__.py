"""From data files to batches of tokens. Nothing in this package imports JAX.

In the order in which data passes through them:

- `sources` and `listing` find the files behind `data.train` and `data.validation`.
- `readers/` turns each file into documents.
- `parts` groups the files into parts, `chunks` cuts a part into chunks and tokenizes them, and `cache` stores those.
- `stream` presents a source's chunks as one long array of tokens, without the text that `holdout` keeps for validation.
- `tasks/` cuts that array into rows, which `order` shuffles and mixes.
- `corpus` is what training uses: it gives the batch at any position.

Beside that path, `identity` and `policy` keep a resumed run on the same rows, and `prefill` and `preview` serve
`jaxlm prepare`.
"""
