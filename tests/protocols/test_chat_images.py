"""Images through the official clients, on each chat protocol."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai
import pytest

from tests.support.chat_clients import PROTOCOLS, Chat, Messages, Responses, scripted_server
from tests.support.chat_models import DIM, content, user
from tests.support.images import png
from trueroll.core import Image
from trueroll.core.parts import data_url
from trueroll.vision import ImageLimits

A, B = png(1), png(2, 100, 70)
CALL = '<tool_call>\n{"name": "dim", "arguments": {"level":0.50}}\n</tool_call><|im_end|>'
DONE = "Done.<|im_end|>"
REFUSED = (openai.BadRequestError, anthropic.BadRequestError)


@pytest.fixture(scope="module")
def server(templated):
    tokenizer = templated("qwen3_vl", vision=True)
    info = {"placeholder_ids": tokenizer.image_processor.placeholder_ids}
    with scripted_server(tokenizer, info=info) as served:
        yield served


def part(protocol, image):
    """`image` may be a URL."""
    url = image if isinstance(image, str) else data_url(image)
    if protocol is Chat:
        return {"type": "image_url", "image_url": {"url": url, "detail": "high"}}
    if protocol is Responses:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if isinstance(image, str):
        return {"type": "image", "source": {"type": "url", "url": url}}
    data = base64.b64encode(image.data).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def shown(server):
    return [span.image for span in server.backend.requests[-1].images]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_screenshot_in_a_tools_result_keeps_the_episode_one_row(server, protocol, stream):
    base = f"/episodes/{protocol.__name__}-{stream}"
    client = protocol(server, stream, base=base, tools=[DIM])
    sampled, _ = server.backend.play(CALL, DONE)
    text = {"type": "input_text" if protocol is Responses else "text", "text": "Look."}
    [call_id] = client.ask([part(protocol, A), text]).call_ids
    client.add_result(call_id, [part(protocol, B)])
    if protocol is Messages:
        client.history[-1]["content"][0]["content"] = [part(protocol, B)]
        counted = client.sdk.messages.count_tokens(**client.prompt_fields()).input_tokens
    assert client.ask().episode["fork"] is None

    first, second = server.backend.prompts
    assert second[: len(first) + len(sampled)] == first + sampled
    assert shown(server) == [A, B]
    assert (
        first == server.post("/tokenize", {"messages": [user(content(A, "Look."))], "tools": [DIM]})["tokens"]
    )
    assert protocol is not Messages or counted == len(second)
    [row] = server.post(f"{base}/close", {})["rows"]
    assert row["responses_create_params"]["input"][0]["content"][0] == part(Responses, A)
    assert row["response"]["output"][1]["output"] == [part(Responses, B)]


def test_responses_takes_the_results_of_custom_tools_and_of_a_computer(server):
    client = Responses(server)
    screenshot = {"type": "computer_screenshot", "image_url": data_url(B)}
    client.history = [
        user("Go."),
        {"type": "custom_tool_call", "call_id": "c", "name": "view", "input": "a.png"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": [part(Responses, A)]},
        {
            "type": "computer_call",
            "call_id": "d",
            "action": {"type": "screenshot"},
            "pending_safety_checks": [],
        },
        {"type": "computer_call_output", "call_id": "d", "output": screenshot},
    ]
    server.backend.play(DONE)
    client.ask()
    assert shown(server) == [A, B]
    text = server.service.tokenizer.decode(server.backend.prompts[0])
    assert '"computer", "arguments": {"action": {"type": "screenshot"}}' in text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_damaged_image_gets_a_400_in_the_protocols_form_and_hurts_nothing(server, protocol, stream):
    server.backend.play(DONE)
    with pytest.raises(REFUSED, match="cannot be decoded") as refused:
        protocol(server, stream).ask([part(protocol, Image(B.data[:999]))])
    assert ("error" in refused.value.body) == (protocol is Messages)
    assert protocol(server, stream).ask([part(protocol, B)]).text == "Done."


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_url_is_fetched_only_from_an_allowed_host_and_holds_up_no_other_request(
    server, protocol, monkeypatch
):
    asked, answer = threading.Event(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.set()
            answer.wait(60)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(A.data)

    server.backend.play(DONE, DONE)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host, ThreadPoolExecutor(2) as pool:
        linked = [part(protocol, f"http://127.0.0.1:{host.server_port}/a.png")]
        with pytest.raises(REFUSED, match="--allowed-media-domains"):
            protocol(server).ask(linked)
        limits = ImageLimits(allowed_media_domains=("127.0.0.1",))
        monkeypatch.setattr(server.service, "settings", replace(server.service.settings, image_limits=limits))
        host.timeout = 60
        pool.submit(host.handle_request)
        waiting = pool.submit(protocol(server).ask, linked)
        assert asked.wait(60)
        assert protocol(server).ask("Hi").text == "Done."
        answer.set()
        waiting.result()
    assert shown(server) == [A]


def test_a_history_of_large_screenshots_fits_the_bodys_limits(server):
    screenshot = png(3, 1280, 720)  # Noise, which is far larger than a real screen's file.
    server.backend.play(DONE)
    Chat(server).ask([part(Chat, screenshot)] * 10)
    assert shown(server) == [screenshot] * 10


def test_ids_in_place_of_messages_do_not_hide_an_image(server):
    with pytest.raises(REFUSED, match="these hold an image"):
        Chat(server).ask([part(Chat, A)], input_ids=[1, 2])


def test_the_status_and_the_refusal_say_whether_the_model_takes_images(server, smol):
    assert server.get("/model_info")["has_image_understanding"] is True
    with scripted_server(smol) as text_only:
        assert text_only.get("/model_info")["has_image_understanding"] is False
        for protocol in PROTOCOLS:
            with pytest.raises(REFUSED, match=r"takes no images.*Send only text"):
                protocol(text_only).ask([part(protocol, A)])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_requests_own_image_settings_are_refused_only_with_an_image(server, protocol):
    settings = {"mm_processor_kwargs": {"max_pixels": 4096}}
    with pytest.raises(REFUSED, match="mm_processor_kwargs is not supported"):
        protocol(server).ask([part(protocol, A)], **settings)
    server.backend.play(DONE)
    assert protocol(server).ask("Hi", **settings).text == "Done."
