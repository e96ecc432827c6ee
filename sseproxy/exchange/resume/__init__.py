"""`on_cut`: further attempts for an answer that broke off."""
