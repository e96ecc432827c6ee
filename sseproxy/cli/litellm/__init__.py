"""`sseproxy import-litellm`: a LiteLLM proxy configuration as one of ours."""
