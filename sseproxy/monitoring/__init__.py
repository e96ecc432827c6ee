"""How each provider is doing, judged from the attempts of all workers."""
