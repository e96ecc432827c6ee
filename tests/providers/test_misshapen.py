"""A value of the wrong shape, in a field that an endpoint or a translation of embeddings reads, is a 400."""

import re

import pytest
import responses
from werkzeug.test import Client

from sseproxy import Config, Gateway
from tests.providers.clouds import CLAUDE
from tests.support.questions import question

ODD = (None, True, 1, 1.5, "", "x", "\ud83d", [], [None], [1], ["x"], [[]], [{}], {}, {"parts": 1}, {"parts": [None]})
CONTENT = {"content": {"parts": [{"text": "a"}]}}
ONE_TEXT = ("content", "outputDimensionality", "taskType", "embedContentConfig", "model")
EMBEDDERS = ("gemini/e", "vertex/gemini-e", "openai/e", "converse/cohere", "converse/nova")
CASES = [  # path, a sound body, the fields to spoil, models
    ("/v1/embeddings", {"input": "a"}, ("input", "dimensions", "encoding_format", "task_type"), EMBEDDERS),
    ("/v1beta/models/{}:embedContent", CONTENT, ONE_TEXT, EMBEDDERS),
    ("/v1beta/models/{}:batchEmbedContents", {}, ("requests",), EMBEDDERS),
    ("/v1beta/models/{}:countTokens", {}, ("generateContentRequest",), ("gemini/m", "vertex/m", "cloudcode/m")),
    ("/v1/chat/completions", question("openai"), ("stream_options",), ("openai/m",)),
    *(
        (path, question("anthropic"), ("anthropic_beta", "anthropic_version", "thinking"), (f"converse/{CLAUDE}",))
        for path in ("/v1/messages", "/v1/messages/count_tokens")
    ),
]


@pytest.mark.parametrize("path, sound, fields, models", CASES, ids=[case[0] for case in CASES])
def test_it_is_refused_by_name_or_left_to_the_provider(path, sound, fields, models):
    formats = {model.partition("/")[0] for model in models}
    providers = {format: {"format": format, "base_url": "http://provider.invalid"} for format in formats}
    client = Client(Gateway(Config.from_dict({"providers": providers})))
    with responses.RequestsMock() as mock:
        mock.post(re.compile(".*"), json={"message": "The provider's word."}, status=400)
        for model in models:
            for spoiled in ({field: value} for field in fields for value in ODD):
                response = client.post(path.format(model), json=sound | {"model": model} | spoiled, buffered=True)
                assert response.status_code == 400, (model, spoiled)
                assert re.match(r"`\w+` |The provider's word", response.json["error"]["message"]), (model, spoiled)
