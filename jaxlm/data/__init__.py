"""Sources, the token cache, and the map from a position to rows of tokens. Never starts a JAX back end."""
