"""The configuration: its tables, and how they are loaded and checked."""

from sseproxy.config.loading import Config

__all__ = ["Config"]
