"""The forms that an image may come in, and those that are refused."""

import base64
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import quote

import numpy as np
import pytest
from anthropic import Anthropic
from openai import BadRequestError, OpenAI
from PIL import Image

from llamasrv import LLM
from llamasrv.api.input import images as image_input
from llamasrv.chat import ImagePart
from llamasrv.errors import ModelError, RequestError
from tests.images.drawing import data_url, noise, saved, user
from tests.support.servers import serving

REPLY = {"max_tokens": 8, "temperature": 0, "logprobs": 0, "ignore_eos": True}
A = noise(1)


def at(url, **fields):
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def scores(llm, *items):
    return pytest.approx([entry.logprob for entry in llm.chat([user(*items)], **REPLY).logprobs], abs=0.01)


def shown(data):
    return np.asarray(image_input.decode(data, ImagePart(None, False, "here")), int)


def png_header(width, height):
    fields = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return saved(A)[:12] + fields + struct.pack(">I", zlib.crc32(fields)) + saved(A)[33:]


def test_every_form_of_one_image_gives_one_reply(vision_llm, tmp_path):
    A.save(tmp_path / "a.png")
    wrapped = "DATA:image/png;BASE64," + base64.encodebytes(saved(A)).decode().replace("\n", "\r\n").rstrip("=\r\n")
    forms = [{"type": "image", "image": source} for source in (A, saved(A), tmp_path / "a.png")]
    forms += [at(wrapped), {"type": "image_url", "image_url": data_url(A)}, saved(A, "BMP")]
    forms += [at("data:image/png;base64," + base64.urlsafe_b64encode(saved(A)).decode()), saved(A, "TIFF")]
    forms += [at("data:image/png;base64," + quote(base64.b64encode(saved(A)), safe=""))]
    expected = scores(vision_llm, A)
    assert [scores(vision_llm, form).expected for form in forms] == [expected] * len(forms)
    assert scores(vision_llm, noise(2)).expected != expected


def test_an_image_is_read_as_a_viewer_shows_it():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert (shown(saved(A.rotate(90, expand=True), exif=exif)) == np.asarray(A)).all()
    assert (shown(saved(A, "WEBP", lossless=True)) == np.asarray(A)).all()
    assert (shown(saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0)))) == 255).all()
    assert (shown(saved(Image.new("I;16", (4, 4), 257 * 100))) == 100).all()
    assert abs(shown(saved(Image.new("RGB", (8, 8), "red").convert("CMYK"), "JPEG")) - [255, 0, 0]).max() < 4
    frames = {"save_all": True, "append_images": [Image.new("RGB", (4, 4), "red")]}
    assert (shown(saved(Image.new("RGB", (4, 4), "blue"), "GIF", **frames)) == [0, 0, 255]).all()


def test_damage_that_a_viewer_overlooks_is_harmless():
    def with_chunk(kind, data, crc=None):
        checksum = struct.pack(">I", zlib.crc32(kind + data) if crc is None else crc)
        return saved(A)[:33] + struct.pack(">I", len(data)) + kind + data + checksum + saved(A)[33:]

    long_text = with_chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(3 * 2**20)))
    for data in (with_chunk(b"tEXt", b"a\0b", crc=0), with_chunk(b"eXIf", b"not a TIFF"), long_text, saved(A)[:-12]):
        assert (shown(data) == np.asarray(A)).all()
    jpeg = saved(A, "JPEG")
    assert (shown(jpeg[:-2]) == shown(jpeg)).all()
    # The orientation, and then a resolution that is text where a fraction belongs.
    exif = b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<HHHIIHHI4sI", 2, 0x112, 3, 1, 6, 0x11A, 2, 4, b"abc", 0)
    assert (shown(saved(A, "JPEG", exif=exif)) == np.rot90(shown(jpeg), -1)).all()


@pytest.mark.parametrize(
    ("mode", "level", "kind"),
    [("I;16B", 25700, "TIFF"), ("I", 25700, "PPM"), ("F", 100 / 255, "TIFF"), ("L", 100, "AVIF")],
)
def test_every_depth_keeps_its_levels(mode, level, kind):
    assert abs(shown(saved(Image.new(mode, (8, 8), level), kind)) - 100).max() <= 1


def test_what_the_model_cannot_take_becomes_a_line_unless_the_user_asks_about_it(tiny, vision_llm):
    def prompt(llm, *messages):
        return llm.model.vocab.decode([token for token in llm.prompt_tokens(list(messages)) if token >= 0])

    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look"}}]}
    result, answer = {**user(b"<svg/>"), "role": "tool"}, {"role": "assistant", "content": "b"}
    assert "An image is left out here, as it is none of PNG" in prompt(vision_llm, user("a"), call, result)
    with LLM(tiny(), n_ctx=64, n_threads=1) as llm:
        for messages in (
            [user(A), answer, user("a")],
            [user("a"), call, result],
            [call, result | user("c") | {"role": "tool"}, user(A)],
        ):
            assert "An image is left out here, as the model takes only text." in prompt(llm, *messages)


def test_low_detail_takes_fewer_tokens(tiny, projector):
    with LLM(tiny("mrope"), mmproj=projector("qwen2vl_merger"), n_ctx=4096) as llm:
        url = data_url(Image.new("RGB", (1024, 256)))
        low, high = (sum(t < 0 for t in llm.prompt_tokens([user(at(url, detail=d))])) for d in ("low", "high"))
    assert (low, high) == (256, 1024)


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        (b"<svg/>", "is none of PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "is none of PNG"),
        (at("data:image/png;base64,iVBO*Rw0K"), "not valid base64"),
        (saved(A)[:-3000], "is damaged"),
        (png_header(9000, 9000), "9000 by 9000 pixels"),
        (png_header(60_000, 60_000), "more than 67,108,864 pixels"),
        (saved(noise(0, (201, 1))), "at most 200 times"),
        ({"type": "image", "image": bytes(image_input.MAX_BYTES + 1)}, "larger than 20 MiB"),
        (at("data:image/png,abc"), "must be in base64"),
        (at("data:image/png;base64,é"), "not valid base64"),
        (at(__file__), "must be a URL"),
        (at(f"file://{__file__}"), "must be a URL"),
        (at(None), "must be a URL"),
        ({"type": "image", "image": __file__}, "a Path"),
        (at(data_url(A), detail="fine"), "must be auto"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_place(vision_llm, item, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        vision_llm.chat([user("a", item)])
    assert refusal.value.param.startswith("messages[0].content[1]")


def test_text_cannot_stand_for_an_image(vision_llm):
    assert min(vision_llm.prompt_tokens("<__media__><image>")) >= 0


def test_too_many_images_are_refused(vision_llm):
    with pytest.raises(RequestError, match="may have 500 images"):
        vision_llm.chat([user(*[at("")] * 501)])


def test_a_model_without_a_projector_says_so(tiny):
    with (
        LLM(tiny(), n_ctx=64, n_threads=1) as llm,
        pytest.raises(RequestError, match=r"content\[0\] is an image.*mmproj"),
    ):
        llm.chat([user(A)])


def test_a_template_that_takes_only_parts_gets_them(tiny, projector, vision_llm):
    template = (
        "{% for m in messages %}{{ m.role }}: {% for p in m.content %}{{ p.text }}{% endfor %}{{ '\\n' }}{% endfor %}"
    )
    with LLM(tiny("tiles"), mmproj=projector(), chat_template=template + "assistant:", n_ctx=512) as llm:
        assert llm.prompt_tokens([user("a", A, "b")]) == vision_llm.prompt_tokens([user("a", A, "b")])


def test_a_wrong_projector_is_named(tiny, projector, model_path, tmp_path):
    with open(projector(), "rb") as whole:  # noqa: PTH123
        (tmp_path / "cut.gguf").write_bytes(whole.read()[:-4000])
    for model, mmproj, reason in [
        (model_path, projector(), "mismatch"),
        (tiny("attention"), projector(), "lacks the tokens"),
        (tiny("tiles"), tiny("tiles"), "as the projector"),
        (tiny("tiles"), tmp_path / "cut.gguf", "as the projector"),
        (tiny("tiles"), tmp_path / "absent.gguf", "no projector at"),
    ]:
        with pytest.raises(ModelError, match=reason):
            LLM(model, mmproj=mmproj, n_ctx=64)


@pytest.fixture
def hosts():
    """Two servers of ours. The first has the image, and redirects to whatever follows /to/."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.seen.append(self.path)
            self.send_response({"/a.png": 200, "/gone": 404}.get(self.path, 302))
            self.send_header("Location", self.path.removeprefix("/to/"))
            self.end_headers()
            self.wfile.write(saved(A))

    servers = [HTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for server in servers:
        server.seen, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


def test_only_listed_hosts_are_fetched_from(tiny, projector, vision_llm, hosts, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    listed, other = (server.host for server in hosts)
    with pytest.raises(RequestError, match="image_hosts"):
        vision_llm.chat([user(at(f"http://{listed}/a.png"))])
    assert not hosts[0].seen
    with LLM(tiny("tiles"), mmproj=projector(), image_hosts=listed, n_ctx=512, n_threads=1) as llm:
        assert scores(llm, at(f"http://{listed}/to//a.png")).expected == scores(vision_llm, A)
        refused = [f"http://{other}/a.png", f"http://{listed}@{other}/a.png"]
        for url in [*refused, f"http://{listed}/to/http://{other}/a.png", f"http://{listed}/to/ftp://{listed}/a.png"]:
            with pytest.raises(RequestError, match="image_hosts"):
                llm.chat([user(at(url))])
        with pytest.raises(RequestError, match="404"):
            llm.chat([user(at(f"http://{listed}/gone"))])
    assert not hosts[1].seen


def test_all_three_protocols_take_images(vision_llm):
    expected = len(vision_llm.prompt_tokens([user(A, "what")]))
    source = {"type": "base64", "media_type": "image/png", "data": data_url(A).partition(",")[2]}
    with serving(vision_llm) as url, OpenAI(base_url=f"{url}/v1", api_key="k") as openai:
        chat = openai.chat.completions.create(model="m", messages=[user(A, "what")], max_tokens=2)
        parts = [{"type": "input_image", "image_url": data_url(A)}, {"type": "input_text", "text": "what"}]
        response = openai.responses.create(model="m", input=[user(*parts)], max_output_tokens=2)
        with Anthropic(base_url=url, api_key="k") as anthropic:
            messages = [user({"type": "image", "source": source}, "what")]
            counted = anthropic.messages.count_tokens(model="m", messages=messages)
        with pytest.raises(BadRequestError, match="is damaged"):
            openai.chat.completions.create(model="m", messages=[user(saved(A)[:-3000])], stream=True)
    assert chat.usage.prompt_tokens == response.usage.input_tokens == counted.input_tokens == expected
