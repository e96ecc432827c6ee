"""What a gateway keeps between requests: client keys and stored responses."""
