"""Makes the body that a provider gets: the client's own with few edits, or a translation of it."""
