"""`sseproxy demo`: the real gateway, on loopback, in front of a scripted provider."""
