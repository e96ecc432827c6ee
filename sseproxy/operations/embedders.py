"""How clients ask for embeddings, and how each provider's batches and vectors are spelled."""

import base64
import struct
from abc import ABC, abstractmethod
from math import inf
from typing import Any, ClassVar

from msgspec import Raw

from sseproxy.core.errors import bad_request
from sseproxy.core.jsontext import Json, dumps, present
from sseproxy.formats.interfaces import ClientRequest, count, plain, value_of

TASKS = {  # Google's name for what a vector is for, by Cohere's
    "search_document": "RETRIEVAL_DOCUMENT",
    "search_query": "RETRIEVAL_QUERY",
    "classification": "CLASSIFICATION",
    "clustering": "CLUSTERING",
}


class EmbeddingRequest(ABC):
    """A client asks for one vector for each of `texts`. Making one raises if the request cannot be translated."""

    texts: list[str]
    dimensions: int | None
    task: str | None
    dropped: list[str]

    def __init__(self, asked: ClientRequest) -> None:
        self.asked = asked

    def encoded(self, vector: list[float]) -> bytes:
        return dumps(vector)

    @abstractmethod
    def answer(self, vectors: list[Raw], tokens: int) -> Json: ...


class OpenAIRequest(EmbeddingRequest):
    _KNOWN = ("model", "input", "dimensions", "encoding_format", "task_type", "input_type", "stream")

    def __init__(self, asked: ClientRequest) -> None:
        super().__init__(asked)
        fields = asked.fields
        self.texts = _input_texts(plain(fields.get("input")))
        self.dimensions = _dimensions(fields, "dimensions")
        task = value_of(fields, "task_type", str, "a string") or value_of(fields, "input_type", str, "a string")
        self.task = TASKS.get(task, task)
        self.dropped = [name for name in fields if name not in self._KNOWN]
        self._encoding = value_of(fields, "encoding_format", str, "a string") or "float"
        if self._encoding not in ("float", "base64"):
            raise bad_request("encoding_format", "must be float or base64.")

    def encoded(self, vector: list[float]) -> bytes:
        if self._encoding == "float":
            return super().encoded(vector)
        return dumps(as_base64(vector))

    def answer(self, vectors: list[Raw], tokens: int) -> Json:
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": self.asked.model, "usage": usage}


class GeminiRequest(EmbeddingRequest):
    _KNOWN = ("model", "content", "outputDimensionality", "taskType")

    def __init__(self, asked: ClientRequest) -> None:
        super().__init__(asked)
        self._is_batch = asked.route.get("verb") == "batchEmbedContents"
        given = value_of(asked.fields, "requests", list, "a list") if self._is_batch else [asked.fields]
        if not given or not all(isinstance(each, dict) for each in given):
            raise bad_request("requests", "must be a list of at least one request.")
        requests = list(map(_flattened, given))
        self.texts = [_content_text(each.get("content")) for each in requests]
        dimensions = {_dimensions(each, "outputDimensionality") for each in requests}
        if len(dimensions) > 1:
            raise bad_request("outputDimensionality", "must be the same in every request of a batch.")
        self.dimensions = dimensions.pop()
        self.dropped = list(dict.fromkeys(name for each in requests for name in each if name not in self._KNOWN))
        tasks = {value_of(each, "taskType", str, "a string") for each in requests}
        if len(tasks) > 1:
            self.task = None
            self.dropped.append("task type")
        else:
            self.task = tasks.pop()

    def answer(self, vectors: list[Raw], tokens: int) -> Json:
        embeddings = [{"values": each} for each in vectors]
        answer = {"embeddings": embeddings} if self._is_batch else {"embedding": embeddings[0]}
        return answer | present(usageMetadata={"promptTokenCount": tokens} if tokens else None)


# By the value of `Wire.embeddings`.
REQUESTS: dict[str | None, type[EmbeddingRequest]] = {"openai": OpenAIRequest, "gemini": GeminiRequest}


def as_base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _input_texts(given: Any) -> list[str]:
    texts = given if isinstance(given, list) else [given]
    if texts and isinstance(given, list) and isinstance(texts[0], int | list):
        raise bad_request(
            "input",
            "holds token numbers, which mean nothing to this provider's model. Send text; "
            "in LangChain, set check_embedding_ctx_length=False.",
        )
    if not texts or not all(text and isinstance(text, str) for text in texts):
        raise bad_request("input", "must be a string or a list of strings, and none of them empty.")
    return texts


def _dimensions(fields: Json, name: str) -> int | None:
    dimensions: int | None = value_of(fields, name, int, "a whole number")
    if dimensions is not None and dimensions < 1:
        raise bad_request(name, "must be above 0.")
    return dimensions


def _flattened(request: Json) -> Json:
    """Google takes snake_case too, and on Vertex the settings are in an object of their own."""
    fields = {_camel_case(name): plain(value) for name, value in request.items()}
    config = value_of(fields, "embedContentConfig", dict, "an object") or {}
    fields.pop("embedContentConfig", None)
    return fields | {_camel_case(name): value for name, value in config.items()}


def _camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.title() for word in rest)


def _content_text(content: Any) -> str:
    """A content has one vector, however many parts it has."""
    parts = content.get("parts") if isinstance(content, dict) else None
    texts = [part.get("text") if isinstance(part, dict) else None for part in parts] if isinstance(parts, list) else []
    if not any(texts) or not all(isinstance(text, str) for text in texts):
        raise bad_request("content", "must have parts of text; nothing else is translated for embeddings.")
    return "\n".join(map(str, texts))


class Embedder(ABC):
    """Writes one provider's request for a batch of texts, and reads its reply."""

    max_texts: ClassVar[int] = 1  # in one call
    max_bytes: ClassVar[float] = inf  # of those texts: the provider's limit in tokens, at two bytes a token
    verb: ClassVar[str] = ""  # in Google's paths

    def __init__(self, model: str, request: EmbeddingRequest) -> None:
        self.model, self.dimensions, self.task = model, request.dimensions, request.task

    @abstractmethod
    def body(self, texts: list[str]) -> Json: ...

    @abstractmethod
    def vectors(self, reply: Json) -> list[Any]:
        """In the order of the texts."""

    def tokens(self, reply: Json) -> int:
        return 0

    def takes(self, task: str) -> bool:
        return False


class OpenAI(Embedder):
    max_texts, max_bytes = 2048, 600_000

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
        return {"requests": list(map(self.entry, texts))}  # the parts of one request would become one vector

    def entry(self, text: str) -> Json:
        model = f"models/{self.model.removeprefix('models/')}"
        return {"model": model, "content": {"parts": [{"text": text}]}, **self.settings()}

    def settings(self) -> Json:
        return present(outputDimensionality=self.dimensions, taskType=self.task)

    def vectors(self, reply: Json) -> list[Any]:
        return [each["values"] for each in reply["embeddings"]]

    def tokens(self, reply: Json) -> int:
        return count(reply.get("usageMetadata"), "promptTokenCount")

    def takes(self, task: str) -> bool:
        return True


class VertexBatch(Gemini):
    def entry(self, text: str) -> Json:
        return present(content={"parts": [{"text": text}]}, embedContentConfig=self.settings() or None)


class VertexSingle(VertexBatch):
    max_texts, verb = 1, "embedContent"

    def body(self, texts: list[str]) -> Json:
        return self.entry(texts[0])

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

    def takes(self, task: str) -> bool:
        return True


class Titan(Embedder):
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

    def takes(self, task: str) -> bool:
        return task in TASKS.values()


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

    def takes(self, task: str) -> bool:
        return task in TASKS.values()


_EMBEDDERS: dict[str, dict[str, type[Embedder]]] = {  # by format, and then by the first of these words in a model's id
    "openai": {"": OpenAI},
    "responses": {"": OpenAI},
    "gemini": {"": Gemini},
    "vertex": {"maas": VertexSingle, "gemini": VertexBatch, "": VertexPredict},
    "converse": {"titan": Titan, "cohere": Cohere, "nova": Nova},
}


def embedder_for(format: str, model: str, request: EmbeddingRequest) -> Embedder | None:
    kind = next((kind for mark, kind in _EMBEDDERS.get(format, {}).items() if mark in model), None)
    if kind is VertexBatch and len(request.texts) == 1:  # as Google's SDK does
        kind = VertexSingle
    return kind(model, request) if kind else None
