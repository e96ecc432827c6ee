"""Cuts a provider's body into frames."""
