"""The ledger, in a SQLite file, Redis or memory."""
