"""Kept answers: for each one an entry, a log of its bytes, and the request that a take-over needs."""
