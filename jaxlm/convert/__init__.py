"""Opens, loads, imports, merges and exports models, in every format that jaxlm reads or writes."""
