"""The status pages: an overview, the keys, a list of requests, and one request."""
