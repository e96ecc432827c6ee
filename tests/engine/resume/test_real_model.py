"""Two llama.cpp servers with one small model, of which the first is killed in mid-answer. Runs only on request:

SSEPROXY_TEST_GGUF=model.gguf pytest -s tests/engine/resume/test_real_model.py    # with llama-server on the PATH
"""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import pytest

from tests.support.client import ask, send
from tests.support.environment import free_port, wait_for
from tests.support.questions import FORMATS
from tests.web.test_sdks import SDKS

MODEL, SERVER = os.environ.get("SSEPROXY_TEST_GGUF"), shutil.which("llama-server")
PROMPT = "Explain in one paragraph how a rainbow forms."
POINTS = 20

pytestmark = pytest.mark.skipif(not (MODEL and SERVER), reason="needs SSEPROXY_TEST_GGUF and llama-server")


@contextmanager
def llama():
    port = free_port()
    command = [SERVER, "-m", MODEL, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "-c", "1024", "-np", "1"]
    command += ["--temp", "0", "-n", "400", "--no-cache-prompt"]  # a cached prompt can change the words
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:

        def is_ready():
            with suppress(OSError):
                return send(f"http://127.0.0.1:{port}/health").status == 200

        try:
            wait_for(is_ready, "llama-server")
            yield process, {"preset": "llamacpp", "base_url": f"http://127.0.0.1:{port}/v1"}
        finally:
            process.kill()


def test_every_sdk_reads_its_answer(embed):
    with llama() as (_, table):
        url = embed({"p": table | {"drop_fields": ["tools", "tool_choice"]}}).url
        texts = {"".join(SDKS[format](url).pieces("m")) for format in FORMATS}
    assert len(texts) == 1 and texts.pop()


def test_an_answer_ends_whole_wherever_its_server_is_killed(embed):
    with llama() as (_, second):
        uncut = ask(embed({"p": second}).url, "openai", prompt=PROMPT, stream=True).read().text
        same = 0
        for point in range(POINTS):
            with llama() as (process, first):
                gateway = embed({"a": first, "b": second}, {"m": ["a/m", "b/m"]}, on_cut="continue")
                response = ask(gateway.url, FORMATS[point % 4], prompt=PROMPT, stream=True)
                while response.read_some().count(b'"text"' if point % 4 == 3 else b'"delta"') < 3 + 3 * point:
                    pass
                process.kill()
                result = response.read()
            assert result.stop and gateway.record().repairs == ["continued"]
            same += result.text == uncut
            if result.text != uncut:
                at = len(os.path.commonprefix([uncut, result.text]))  # noqa: RUF071 (characters are meant)
                before, got, wanted = uncut[:at][-40:], result.text[at:][:40], uncut[at:][:40]
                print(f"\nkill {point}: after {before!r} came {got!r}, not {wanted!r}")
    print(f"\n{same} of {POINTS} equal the uncut answer of {len(uncut)} characters")
