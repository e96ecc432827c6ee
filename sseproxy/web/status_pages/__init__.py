"""The status pages: an overview, the requests, the spend and the keys."""
