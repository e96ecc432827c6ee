"""The operator's side: ledger, limits, metrics, log, captures and status page."""
