"""`sseproxy import-litellm` converts a LiteLLM proxy configuration into one for sseproxy."""
