"""The configuration: its tables, and how they are loaded and checked."""

from sseproxy.config.loading import Config, read_toml

__all__ = ["Config", "read_toml"]
