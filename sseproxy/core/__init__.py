"""What every other part shares: the neutral request and reply, the record, errors and JSON."""
