"""Judges a provider's reply, and gives the client exactly one ending. It does no I/O."""
