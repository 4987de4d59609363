import json
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect, sync_playwright

from tests.servers import eventually, hosting, serving

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
HTML = '<img src=x onerror="document.title=1"><script>document.title=1</script> [a](javascript:b)'
RENDER = "async text => (await import('./static/markdown.js')).markdown(text)"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH, or its path in CHROMIUM")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET) as browser:
        expect.set_options(timeout=60_000)
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", errors.append)
        yield page
        assert not errors


def steer(page, **fields):
    """Adds fields to the page's requests on their way to the real server. Returns those requests."""
    bodies = []

    def forward(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(bodies[-1] | fields))

    page.route("**/v1/chat/completions", forward)
    return bodies


def ask(page, text):
    page.keyboard.type(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").last


def test_a_conversation_by_keyboard_with_timings_and_stats(page, url):
    requests, bodies = [], steer(page, max_tokens=12, ignore_eos=True, temperature=0)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url)
    expect(page.locator("#model")).to_have_text("test/model")
    for question in ("Name a river", "Another"):
        reply = ask(page, question)
        expect(reply).to_have_attribute("aria-busy", "false")
        expect(reply.locator("figcaption")).to_contain_text("12 tokens at")
    expect(reply.get_by_role("img", name="Time between tokens")).to_be_visible()
    assert [message["role"] for message in bodies[1]["messages"]] == ["user", "assistant", "user"]
    expect(page.locator("#figures div", has_text="First token").locator("dd")).to_contain_text("s")
    assert all(address.startswith(url) for address in requests)
    page.get_by_role("button", name="New chat").press("Enter")
    expect(page.locator("article")).to_have_count(0)


@pytest.mark.parametrize("how", ["button", pytest.param("escape", marks=pytest.mark.slow)])
def test_stop_frees_the_slot(page, url, llm, how):
    steer(page, ignore_eos=True)
    page.goto(url)
    reply = ask(page, "Tell a story")
    expect(reply.locator("svg")).to_be_visible()
    [job] = llm._engine._stepper.scheduler.running
    page.get_by_role("button", name="Stop").click() if how == "button" else page.keyboard.press("Escape")
    expect(reply).to_contain_text("Stopped")
    eventually(lambda: llm._engine._stepper.is_idle)
    assert job.finish_reason is None


def test_text_that_looks_like_html_stays_text(page, url):
    steer(page, choices=[f"**bold** {HTML}"])
    page.goto(url)
    reply = ask(page, "<b>mine</b>")
    expect(reply.locator(".text")).to_have_text(f"bold {HTML}")
    assert reply.locator(".text *").evaluate_all("nodes => nodes.map(node => node.tagName)") == ["P", "STRONG"]
    expect(page.locator(".user")).to_have_text("<b>mine</b>")
    assert page.title() == "llamasrv"


def test_markdown(page, url):
    link = '<a href="https://a.example/x" target="_blank" rel="noopener noreferrer">i</a>'
    page.goto(url)
    for text, html in {
        "# A *b*\n---": "<h3>A <em>b</em></h3><hr>",
        "a_b_c, 2 * 3 * 4, `**x**`, \\*y\\*": "<p>a_b_c, 2 * 3 * 4, <code>**x**</code>, *y*</p>",
        "3. a\r\n   - b\r\n\r\n4. c": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>',
        "```c\n# <i>\n\n  x": '<pre tabindex="0"><code># &lt;i&gt;\n\n  x</code></pre>',
        "> ***q***": "<blockquote><p><strong><em>q</em></strong></p></blockquote>",
        "a|b\n-|-\n1|2": "<table><tr><th>a</th><th>b</th></tr><tr><td>1</td><td>2</td></tr></table>",
        "![i](https://a.example/x)": f"<p>{link}</p>",
    }.items():
        assert page.evaluate(f"async text => (await ({RENDER})(text)).innerHTML", text) == html

    marks = ["*", "**", "_", "`", "```", "\n", "  ", "> ", "- ", "1. ", "# ", "|", "-|-", "[", "](", ")", "<i>", "\\"]

    @settings(max_examples=20)
    @given(st.lists(st.lists(st.sampled_from([*marks, "Z"]), max_size=40).map("".join), min_size=20, max_size=20))
    def keeps_words_and_makes_no_markup_of_html(texts):
        render = f"texts => Promise.all(texts.map(async text => (await ({RENDER})(text)).innerHTML))"
        for text, html in zip(texts, page.evaluate(render, texts), strict=True):
            assert "<i>" not in html
            assert "```" in text or html.count("Z") == text.count("Z")

    keeps_words_and_makes_no_markup_of_html()


def test_an_error_is_shown_and_the_question_comes_back(page, url):
    steer(page, temperature=-1)
    page.goto(url)
    expect(ask(page, "Hello").get_by_role("alert")).to_contain_text("temperature")
    expect(page.get_by_label("Message")).to_have_value("Hello")


@pytest.mark.slow
def test_a_key_a_prefix_and_a_snippet_that_runs(page, llm):
    with serving(llm, api_key="sésame", root_path="/llm", alias='it\'s "odd"') as url:
        steer(page, choices=["Open"])
        page.goto(f"{url}/llm")
        for key, note in (("wrong", "needs a key"), ("sésame", "refused")):
            expect(page.locator("#key-note")).to_contain_text(note)
            expect(page.get_by_label("API key")).to_be_focused()
            ask(page, key)
        expect(ask(page, "Hello").locator(".text")).to_have_text("Open")
    with serving(llm, api_key="sesame", alias='it\'s "odd"') as url:
        page.goto(url)
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#snippet")).to_contain_text("odd")
        page.get_by_role("button", name="Copy").click()
        expect(page.locator("#copy")).to_have_text("Copied")
        code = page.evaluate("navigator.clipboard.readText()")
        assert "sesame" not in code
        short = code.replace("messages=[", "max_tokens=2, messages=[")
        assert subprocess.check_output([sys.executable, "-c", short], env=os.environ | {"LLAMASRV_API_KEY": "sesame"})


@pytest.mark.slow
def test_the_model_can_be_chosen_and_has_its_own_stats(page, tiny):
    odd = 'b "{x}" \\ <i>'
    with hosting(model=[f"a={tiny()}", f"{odd}={tiny(seed=1)}"]) as registry:
        bodies = steer(page, choices=["hi"])
        page.set_viewport_size({"width": 360, "height": 640})
        page.goto(registry.url)
        page.get_by_label("Model").select_option(odd)
        expect(page.locator("#figures")).to_contain_text("not loaded")
        page.get_by_label("Message").focus()
        expect(ask(page, "Hello").locator(".text")).to_have_text("hi")
        expect(page.locator("#figures")).to_contain_text("KV cache in use")
        assert (bodies[0]["model"], page.evaluate("document.body.scrollWidth")) == (odd, 360)
        page.get_by_label("Model").select_option("a")
        expect(page.locator("#figures")).to_contain_text("not loaded")


def test_a_phone_needs_no_sideways_scrolling(page, url):
    page.set_viewport_size({"width": 360, "height": 640})
    steer(page, choices=["```\n" + "wide" * 30 + "\n```"])
    page.goto(url)
    expect(ask(page, "long" * 20)).to_have_attribute("aria-busy", "false")
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    assert page.evaluate("[document.body, document.getElementById('log')].map(node => node.scrollWidth)") == [360, 360]
    page.get_by_role("button", name="Server").click()
    expect(page.get_by_text("KV cache in use")).to_be_in_viewport()
