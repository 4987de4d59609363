import json
import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from llamasrv import LLM
from tests.images.drawing import noise
from tests.support.servers import eventually, hosting, server_process, serving
from tests.support.tiny_models import write_tiny_projector

HTML = '<img src=x onerror="document.title=1"><script>document.title=1</script> [a](javascript:b)'


@pytest.fixture(scope="module")
def short_url(tiny):
    """A server whose context a few messages fill."""
    with LLM(tiny(), n_ctx=256) as llm, serving(llm) as url:
        yield url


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
    bodies = steer(page, max_tokens=12, ignore_eos=True, temperature=0)
    page.goto(url)
    expect(page.locator("#model")).to_have_text("test/model")
    for question in ("Name a river", "Another"):
        reply = ask(page, question)
        expect(reply).to_have_attribute("aria-busy", "false")
        expect(reply.locator("figcaption")).to_contain_text("12 tokens at")
    expect(reply.get_by_role("img", name="Time between tokens")).to_be_visible()
    assert [message["role"] for message in bodies[1]["messages"]] == ["user", "assistant", "user"]
    expect(page.locator("#figures div", has_text="First token").locator("dd")).to_contain_text("s")
    assert all(address.startswith(url) for address in page.requests)
    page.get_by_role("button", name="New chat").press("Enter")
    expect(page.locator("article")).to_have_count(0)


@pytest.mark.slow
def test_a_long_prompt_shows_its_progress(page, url):
    steer(page, max_tokens=2, cache_prompt=False)
    page.goto(url)
    page.locator("#message").fill("one two three " * 600)
    reply = ask(page, "")
    expect(reply).to_contain_text("Reading the conversation")
    expect(reply).to_have_attribute("aria-busy", "false", timeout=60_000)
    expect(reply.locator("progress")).to_have_count(0)


@pytest.mark.parametrize("how", ["button", pytest.param("escape", marks=pytest.mark.slow)])
def test_stop_frees_the_slot(page, url, llm, how):
    steer(page, ignore_eos=True)
    page.goto(url)
    reply = ask(page, "Tell a story")
    expect(reply.locator("svg")).to_be_visible()
    [job] = llm.runtime.engine._stepper.scheduler.running
    page.get_by_role("button", name="Stop").click() if how == "button" else page.keyboard.press("Escape")
    expect(reply).to_contain_text("Stopped")
    eventually(lambda: llm.runtime.engine._stepper.is_idle)
    assert job.finish_reason is None


def test_text_that_looks_like_html_stays_text(page, url):
    steer(page, choices=[f"**bold** {HTML}"])
    page.goto(url)
    reply = ask(page, "<b>mine</b>")
    expect(reply.locator(".text")).to_have_text(f"bold {HTML}")
    assert reply.locator(".text *").evaluate_all("nodes => nodes.map(node => node.tagName)") == ["P", "STRONG"]
    expect(page.locator(".user")).to_have_text("<b>mine</b>")
    assert page.title() == "llamasrv"


def answered(page, text):
    reply = ask(page, text)
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.press("Enter")


def texts(body):
    return [message["content"] for message in body["messages"]]


def test_conversations_and_their_settings_survive_a_reload_and_are_listed(page, short_url):
    bodies = steer(page, choices=["**ok**"])
    page.goto(short_url)
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0.25")
    page.get_by_label("Message").focus()
    answered(page, "First")
    press(page, "New chat")
    page.get_by_label("Temperature").fill("")
    page.get_by_label("Message").focus()
    answered(page, "Second")
    expect(page.locator("nav a")).to_have_text(["Second", "First"])
    page.reload()
    expect(page.locator(".user")).to_have_text(["Second"])
    page.get_by_role("link", name="First").press("Enter")
    expect(page.locator(".user")).to_have_text(["First"])
    expect(page.locator("figcaption")).to_contain_text("test/model")
    expect(page.locator(".text strong")).to_have_text("ok")
    answered(page, "More")
    assert [body.get("temperature") for body in bodies] == [0.25, None, 0.25]
    assert texts(bodies[-1]) == ["Be brief.", "First", "**ok**", "More"]
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Delete First")
    expect(page.locator("nav a")).to_have_text(["Second"])
    expect(page.locator("article")).to_have_count(0)


@pytest.mark.slow
def test_edit_retry_and_copy(page, short_url):
    bodies = steer(page, choices=["So:\n```\n  a\n```"])
    page.goto(short_url)
    for question in ("One", "Two"):
        answered(page, question)
    for name, copied in (("Copy the code", "  a"), ("Copy the reply", "So:\n```\n  a\n```")):
        press(page, name)
        assert page.evaluate("navigator.clipboard.readText()") == copied
    # Chromium reports some streams as aborted although it has read them whole, so the page says when this one ends.
    with page.expect_response(lambda response: "chat/completions" in response.url):
        press(page, "Retry")
    expect(page.locator("article").last).to_have_attribute("aria-busy", "false")
    assert bodies[2] == bodies[1]
    page.get_by_role("button", name="Edit").first.click()
    page.keyboard.press("End")
    answered(page, "!")
    assert texts(bodies[3]) == ["One!"]
    expect(page.locator("article")).to_have_count(2)


@pytest.mark.slow
def test_a_double_click_sends_once_and_a_stopped_question_stays(page, short_url):
    held = []
    page.route("**/v1/chat/completions", lambda route: held.append(route.request.post_data_json))
    page.goto(short_url)
    page.get_by_label("Message").fill("One")
    page.get_by_role("button", name="Send").dblclick()
    press(page, "Stop")
    expect(page.locator("figcaption")).to_have_text("Stopped")
    with page.expect_request("**/v1/chat/completions") as second:
        ask(page, "Two")
    assert texts(second.value.post_data_json) == ["One", "Two"]
    page.reload()
    expect(page.locator("figcaption")).to_have_text(["Stopped", "Interrupted"])


def test_an_error_is_in_view_and_the_question_comes_back(page, short_url):
    page.set_viewport_size({"width": 320, "height": 568})
    page.goto(short_url)
    page.get_by_label("Message").fill(long := "word\n" * 300)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("too long")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    expect(page.get_by_label("Message")).to_have_value(long)
    expect(page.locator("article")).to_have_count(0)


@pytest.mark.slow
@pytest.mark.parametrize("reply", ["ok", "k" * 90], ids=["refused", "cut"])
def test_a_full_context_offers_to_forget_the_oldest_messages(page, short_url, reply):
    bodies = steer(page, choices=[reply])
    page.goto(short_url)
    answered(page, "a" * (120 if reply == "ok" else 40))
    ask(page, last := "b" * (120 if reply == "ok" else 40))
    press(page, "Forget the oldest messages")
    expect(page.locator(".text")).to_have_text([reply, reply])
    assert texts(bodies[-1]) == [last]
    expect(page.locator(".forgotten")).to_have_count(2)
    expect(page.get_by_label("Message")).to_have_value("")


@pytest.mark.slow
def test_nothing_is_forgotten_for_a_message_that_is_too_long_by_itself(page, short_url):
    bodies = steer(page, choices=["ok"])
    page.goto(short_url)
    answered(page, "First")
    page.get_by_label("Message").fill("word " * 300)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("too long")
    page.get_by_label("Message").fill("")
    expect(page.locator("#notice")).to_be_hidden()
    answered(page, "Second")
    assert texts(bodies[-1]) == ["First", "ok", "Second"]


@pytest.mark.slow
def test_an_image_is_sent_and_kept(page, tiny, tmp_path):
    noise(0).save(tmp_path / "a.png")
    projector = str(write_tiny_projector(tmp_path / "mmproj.gguf"))
    with LLM(tiny("tiles"), mmproj=projector, n_ctx=2048) as llm, serving(llm) as url:
        bodies = steer(page, choices=["seen"])
        page.goto(url)
        page.locator("#files").set_input_files(tmp_path / "a.png")
        expect(page.get_by_role("button", name="Remove the image")).to_be_visible()
        expect(ask(page, "What?").locator(".text")).to_have_text("seen")
        assert [part["type"] for part in texts(bodies[0])[0]] == ["image_url", "text"]
        page.reload()
        expect(page.get_by_alt_text("Attached image")).to_be_visible()


@pytest.mark.slow
def test_an_outage_is_told_and_the_models_are_listed_again_after_it(page, tiny):
    with server_process(f"old={tiny()}") as server:
        page.goto(server.url)
        expect(page.locator("#model")).to_have_text("old")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    with server_process(f"a={tiny()}", f"b={tiny()}", "--port", server.url.rpartition(":")[2]):
        expect(page.locator("#models option")).to_have_text(["a", "b"])
        expect(page.locator("#notice")).to_be_hidden()


@pytest.mark.slow
def test_the_api_reference_works_offline_and_its_example_runs(page, url):
    page.goto(f"{url}/docs")
    page.get_by_role("button", name="post /v1/chat/completions").first.click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")
    assert all(address.startswith((url, "blob:")) for address in page.requests)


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
        page.get_by_role("button", name="Copy the example").click()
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
        press(page, "Chats")
        press(page, "New chat")
        page.get_by_label("Model").select_option("a")
        expect(page.locator("#figures")).to_contain_text("not loaded")
        press(page, "Chats")
        page.get_by_role("link", name="Hello").click()
        expect(page.get_by_label("Model")).to_have_value(odd)


@pytest.mark.slow
def test_a_phone_needs_no_sideways_scrolling(page, url):
    page.set_viewport_size({"width": 320, "height": 640})
    steer(page, choices=["```\n" + "wide" * 30 + "\n```"])
    page.goto(url)
    expect(ask(page, "long" * 20)).to_have_attribute("aria-busy", "false")
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    assert page.evaluate("[document.body, document.getElementById('log')].map(node => node.scrollWidth)") == [320, 320]
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("System prompt")).to_be_in_viewport()
    page.get_by_role("button", name="Chats").click()
    expect(page.get_by_role("link", name="long")).to_be_in_viewport(ratio=1)


def hold(page):
    """Keeps the page's requests from the server. Returns their routes, for the test to finish."""
    routes = []
    page.route("**/v1/chat/completions", lambda route: routes.append(route))
    return routes


def release(route, text):
    route.continue_(post_data=json.dumps(route.request.post_data_json | {"choices": [text]}))


@pytest.mark.slow
def test_two_tabs_lose_neither_message(page, short_url):
    held = hold(page)
    page.goto(short_url)
    with page.expect_request("**/v1/chat/completions"):
        ask(page, "One")
    other = page.context.new_page()
    steer(other, choices=["second"])
    other.goto(page.url)
    expect(other.locator(".user")).to_have_text(["One"])
    answered(other, "Two")
    release(held[0], "first")
    for tab in (page, other):
        expect(tab.locator(".text")).to_have_text(["first", "second"])
    page.reload()
    expect(page.locator(".user, .text")).to_have_text(["One", "first", "Two", "second"])


@pytest.mark.slow
def test_a_crash_before_the_first_token_keeps_the_question(page, short_url):
    page.route("**/v1/chat/completions", lambda route: route.abort(), times=1)
    page.goto(short_url)
    expect(ask(page, "One")).to_contain_text("Interrupted")
    expect(page.locator("#notice")).to_be_hidden()
    page.reload()
    steer(page, choices=["ok"])
    press(page, "Retry")
    expect(page.locator(".user, .text")).to_have_text(["One", "ok"])


@pytest.mark.slow
def test_an_early_retry_keeps_the_later_turns(page, short_url):
    steer(page, choices=["old"])
    page.goto(short_url)
    for question in ("One", "Two"):
        answered(page, question)
    steer(page, choices=["new"])
    page.get_by_role("button", name="Retry").first.click()
    expect(page.locator(".user, .text")).to_have_text(["One", "new"])
    expect(page.locator(".assistant")).to_have_attribute("aria-busy", "false")
    page.reload()
    press(page, "Previous version")
    expect(page.locator(".user, .text")).to_have_text(["One", "old", "Two", "old"])


@pytest.mark.slow
def test_settings_and_an_unsent_message_survive_a_reload(page, short_url):
    page.goto(short_url)
    page.get_by_label("Temperature").fill("0.25")
    page.get_by_label("Message").fill("Not yet")
    expect(page.locator("nav a")).to_have_text(["Not yet"])
    page.reload()
    expect(page.get_by_label("Temperature")).to_have_value("0.25")
    expect(page.get_by_label("Message")).to_have_value("Not yet")
    page.get_by_label("Message").fill("")
    press(page, "New chat")
    expect(page.locator("nav a")).to_have_count(0)


@pytest.mark.slow
def test_a_reply_goes_on_while_another_chat_is_open(page, short_url):
    held = hold(page)
    page.goto(short_url)
    with page.expect_request("**/v1/chat/completions"):
        ask(page, "One")
    press(page, "New chat")
    expect(page.locator("article")).to_have_count(0)
    release(held[0], "whole")
    page.get_by_role("link", name="One").click()
    expect(page.locator(".text")).to_have_text("whole")


@pytest.mark.slow
def test_a_slow_click_copies_code_while_the_reply_streams(page, url):
    steer(page, grammar='root ::= "```\\ncode\\n```\\n" [a-z \\n]{2000,}')
    page.goto(url)
    reply = ask(page, "Go")
    expect(reply.locator("svg")).to_be_visible()
    reply.get_by_role("button", name="Copy the code").click(delay=1500)
    assert page.evaluate("navigator.clipboard.readText()") == "code"
    expect(page.get_by_role("button", name="Stop")).to_be_visible()


@pytest.mark.slow
def test_enter_starts_a_line_on_a_phone(browser, short_url):
    with browser.new_context(is_mobile=True, has_touch=True) as context:
        (page := context.new_page()).goto(short_url)
        page.get_by_label("Message").focus()
        ask(page, "One")
        expect(page.get_by_label("Message")).to_have_value("One\n")


@pytest.mark.slow
def test_chats_of_version_1_open_whole(page, short_url):
    question = {"role": "user", "images": []}
    reply = {"role": "assistant", "reasoning": "", "arrivals": [5], "isPending": False, "model": "test/model"}
    messages = [kind | {"content": text} for kind, text in zip([question, reply] * 2, "abcd", strict=True)]
    chat = {"id": "x", "title": "a", "updated": 1, "settings": {"top_k": 3}, "messages": messages, "forgotten": 2}
    page.goto(f"{short_url}/health")
    page.evaluate(
        """(chat) => new Promise((resolve) => {
            const opening = indexedDB.open("llamasrv", 1);
            opening.onupgradeneeded = () => {
                const store = opening.result.createObjectStore("conversations", { keyPath: "id" });
                store.createIndex("list", ["updated", "title"]);
                store.put(chat);
            };
            opening.onsuccess = () => resolve(opening.result.close());
        })""",
        chat,
    )
    bodies = steer(page, choices=["f"])
    page.goto(f"{short_url}/#x")
    expect(page.locator(".user, .text")).to_have_text(list("abcd"))
    answered(page, "e")
    assert (texts(bodies[0]), bodies[0]["top_k"]) == (list("cde"), 3)
