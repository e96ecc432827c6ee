"""Where and how a provider takes a request for one of its models."""
