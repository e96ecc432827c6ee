"""`sseproxy check`.

It shares no code with the gateway's formats or framing, so that a fault there cannot pass its own check.
"""
