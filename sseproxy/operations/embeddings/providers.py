"""A provider's side of translated embeddings: the body of one batch, and the vectors in its reply."""

from abc import ABC, abstractmethod
from math import inf
from typing import Any, ClassVar

from sseproxy.core.jsontext import Json, present
from sseproxy.formats.interfaces import count
from sseproxy.operations.embeddings.clients import TASKS, Wanted


class Embedder(ABC):
    max_texts: ClassVar[int] = 1  # in one call
    max_bytes: ClassVar[float] = inf  # of those texts: the provider's limit in tokens, at two bytes a token
    verb: ClassVar[str] = ""  # in Google's paths
    takes_task: ClassVar[bool] = True

    def __init__(self, model: str, wanted: Wanted) -> None:
        self.model, self.dimensions, self.task = model, wanted.dimensions, wanted.task

    @abstractmethod
    def body(self, texts: list[str]) -> Json: ...

    @abstractmethod
    def vectors(self, reply: Json) -> list[Any]:
        """In the order of the texts."""

    def tokens(self, reply: Json) -> int:
        return 0


class OpenAI(Embedder):
    max_texts, max_bytes, takes_task = 2048, 600_000, False

    def body(self, texts: list[str]) -> Json:
        return present(model=self.model, input=texts, dimensions=self.dimensions)

    def vectors(self, reply: Json) -> list[Any]:
        data = reply["data"]
        by_index = {each.get("index", place): each["embedding"] for place, each in enumerate(data)}
        return [by_index[index] for index in range(len(data))]

    def tokens(self, reply: Json) -> int:
        return count(reply.get("usage"), "prompt_tokens") or count(reply.get("usage"), "total_tokens")


class Gemini(Embedder):
    max_texts, verb = 100, "batchEmbedContents"

    def body(self, texts: list[str]) -> Json:
        return {"requests": list(map(self.request, texts))}  # the parts of one request would become one vector

    def request(self, text: str) -> Json:
        model = f"models/{self.model.removeprefix('models/')}"
        return {"model": model, "content": {"parts": [{"text": text}]}, **self.settings()}

    def settings(self) -> Json:
        return present(outputDimensionality=self.dimensions, taskType=self.task)

    def vectors(self, reply: Json) -> list[Any]:
        return [each["values"] for each in reply["embeddings"]]

    def tokens(self, reply: Json) -> int:
        return count(reply.get("usageMetadata"), "promptTokenCount")


class VertexBatch(Gemini):
    def request(self, text: str) -> Json:
        return present(content={"parts": [{"text": text}]}, embedContentConfig=self.settings() or None)


class VertexSingle(VertexBatch):
    max_texts, verb = 1, "embedContent"

    def body(self, texts: list[str]) -> Json:
        return self.request(texts[0])

    def vectors(self, reply: Json) -> list[Any]:
        return [reply["embedding"]["values"]]


class VertexPredict(Embedder):
    max_texts, max_bytes, verb = 250, 40_000, "predict"

    def body(self, texts: list[str]) -> Json:
        instances = [present(content=text, task_type=self.task) for text in texts]
        return present(instances=instances, parameters=present(outputDimensionality=self.dimensions) or None)

    def vectors(self, reply: Json) -> list[Any]:
        return [each["embeddings"]["values"] for each in reply["predictions"]]

    def tokens(self, reply: Json) -> int:
        return sum(count(each["embeddings"].get("statistics"), "token_count") for each in reply["predictions"])


class Titan(Embedder):
    takes_task = False

    def body(self, texts: list[str]) -> Json:
        return present(inputText=texts[0], dimensions=self.dimensions)

    def vectors(self, reply: Json) -> list[Any]:
        return [reply["embedding"]]

    def tokens(self, reply: Json) -> int:
        return count(reply, "inputTextTokenCount")


class Cohere(Embedder):
    max_texts = 96

    def body(self, texts: list[str]) -> Json:
        kind = next((name for name, task in TASKS.items() if task == self.task), "search_document")
        return present(texts=texts, input_type=kind, embedding_types=["float"], output_dimension=self.dimensions)

    def vectors(self, reply: Json) -> list[Any]:
        found = reply["embeddings"]
        return list(found["float"] if isinstance(found, dict) else found)


class Nova(Embedder):
    _PURPOSES = {"RETRIEVAL_QUERY": "GENERIC_RETRIEVAL", "CLASSIFICATION": "CLASSIFICATION", "CLUSTERING": "CLUSTERING"}

    def body(self, texts: list[str]) -> Json:
        parameters = present(
            embeddingPurpose=self._PURPOSES.get(self.task or "", "GENERIC_INDEX"),
            embeddingDimension=self.dimensions,
            text={"value": texts[0], "truncationMode": "NONE"},
        )
        return {"taskType": "SINGLE_EMBEDDING", "singleEmbeddingParams": parameters}

    def vectors(self, reply: Json) -> list[Any]:
        return [each["embedding"] for each in reply["embeddings"]]


_EMBEDDERS: dict[str, dict[str, type[Embedder]]] = {  # by format, and then by the first part that a model's id has
    "openai": {"": OpenAI},
    "responses": {"": OpenAI},
    "gemini": {"": Gemini},
    "vertex": {"maas": VertexSingle, "gemini": VertexBatch, "": VertexPredict},
    "converse": {"titan": Titan, "cohere": Cohere, "nova": Nova},
}


def embedder_for(format: str, model: str, wanted: Wanted) -> Embedder | None:
    kind = next((kind for mark, kind in _EMBEDDERS.get(format, {}).items() if mark in model), None)
    if kind is VertexBatch and len(wanted.texts) == 1:  # as Google's SDK does
        kind = VertexSingle
    return kind(model, wanted) if kind else None
