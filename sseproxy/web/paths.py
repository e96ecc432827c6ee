"""The spellings of a path that mean the same route."""

import re

_ROUTES = "chat|completions|embeddings|audio|images|responses|rerank|moderations"
_AZURE = re.compile(f"(/v1)?/openai(/deployments/(?P<model>.+?)(?=/({_ROUTES})(/|$)))?(?=/)")


def usual(path: str) -> tuple[str, str | None]:
    """The path without Azure's prefix or stray slashes, and the model if the prefix names one."""
    path = re.sub("//+", "/", path).rstrip("/")
    if azure := _AZURE.match(path):
        return path[azure.end() :], azure["model"]
    return path, None
