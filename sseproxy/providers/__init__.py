"""How a provider is reached: endpoints, credentials and presets."""
