"""What proves to a provider who is calling."""
