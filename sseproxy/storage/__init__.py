"""What a gateway keeps between requests, in SQLite or Redis: the ledger, client keys and stored responses."""
