"""Client keys: the store that `sseproxy keys` writes, and the directory that a gateway reads."""
