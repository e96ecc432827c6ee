"""Embeddings in translation: what a client asks for, how each provider spells it, and the batches between them."""
