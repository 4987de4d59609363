"""The HTML report."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from llamasrv.errors import RequestError
from llamasrv.profiling import documents, ops, speculative, step, sweep, trace
from llamasrv.profiling.gate.verdicts import PHASES, Judge
from llamasrv.profiling.report import write_report

MARKUP = "</pre></svg></title><img src=x onerror=alert(1)><script>alert(1)</script> $\\frac &amp; {{ 1 + 1 }} 漢"


def comparison(origin, rounds):
    judge = Judge(0.05, {})
    for index in range(rounds):
        costs = {"native": 1, "control": 1, "low-level": 1.01, "llm": 1.02, "http": 1.2, "<b>rival</b>": 0.9}
        times = {name: cost * (1 + (index * len(name)) % 5 / 1000) for name, cost in costs.items()}
        judge.add(dict.fromkeys(PHASES, times))
    rows = [row.fields() for row in judge.rows]
    settings = {"budget": 5, "confidence": 0.95, "baseline": None}
    return documents.new("compare", verdict=judge.verdict, rows=rows, provenance=origin, **settings)


@pytest.fixture(scope="module")
def traced(tiny):
    return trace(tiny(), max_tokens=12, n_ctx=64)


@pytest.fixture(scope="module")
def page():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        yield browser.new_page(viewport={"width": 1280, "height": 900})


@pytest.mark.slow
def test_a_browser_shows_every_chart_and_text_stays_text(traced, page, tmp_path):
    origin = {**traced["provenance"], "model": MARKUP}
    samples = [{"thread": "main", "frames": [MARKUP, "llama_decode (libllama.so)"], "samples": 3}]
    documents.write(tmp_path / "trace.json", {**traced, "reply": MARKUP, "provenance": origin})
    documents.write(tmp_path / "compare.json", comparison(origin, 12))
    documents.write(tmp_path / "flame.json", documents.new("flame", provenance=None, rate=50, stacks=samples))
    # Away from its folder, to show that it needs nothing there.
    (tmp_path / "elsewhere").mkdir()
    alone = write_report(tmp_path).rename(tmp_path / "elsewhere" / "report.html")
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(alone.as_uri())
    assert (requests, complaints) == ([alone.as_uri()], [])
    for name in ("latency", "phases", "compare", "flame"):
        box = page.locator(f"#{name} svg").bounding_box()
        assert box["width"] > 500
        assert box["height"] > 40
    assert page.evaluate("[...document.querySelectorAll('#latency use')].some(dot => dot.getBBox().height > 0)")
    assert page.locator("script, img, svg b").count() == 0
    assert page.locator("#reply").text_content() == MARKUP
    assert page.title() == f"llamasrv profile: {MARKUP}"
    assert f"{MARKUP}: 100.0%" in page.locator("#flame title").all_text_contents()
    labels = page.locator("#compare text").all_text_contents()
    assert {"prefill: low-level", "decode: http", "decode: <b>rival</b>"} <= set(labels)
    assert "Regression" in page.locator("#compare p").first.inner_text()
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_the_report_shows_what_the_folder_holds(traced, tmp_path):
    with pytest.raises(RequestError, match="has no trace"):
        write_report(tmp_path)
    documents.write(tmp_path / "compare.json", comparison(traced["provenance"], 1))
    html = write_report(tmp_path).read_text()
    assert "too few rounds" in html
    assert 'id="phases"' not in html


def test_a_damaged_document_is_named(traced, tmp_path):
    (tmp_path / "trace.json").write_text(json.dumps({**traced, "phases": [{"phase": "decode"}]}))
    with pytest.raises(RequestError, match=r"trace\.json is damaged"):
        write_report(tmp_path)


@pytest.mark.slow
def test_each_benchmark_adds_a_chart_and_a_conclusion_in_plain_words(tiny, page, tmp_path):
    ops(tiny(), out=tmp_path, repeat=1)
    step(tiny(), out=tmp_path, repeat=2, batch=[1, 4])
    sweep(tiny(), out=tmp_path, threads=[1], max_tokens=2, rounds=1, prompt="a", n_ctx=256)
    speculative(tiny(), out=tmp_path, drafts=["ngram"], tasks=["chat"], rounds=1, max_tokens=2, n_ctx=512)
    page.goto((tmp_path / "report.html").as_uri())
    conclusions = {
        "ops": "largest part of decode",
        "step": "A pass of",
        "sweep": "No setting",
        "speculative": "No drafter",
    }
    for name, words in conclusions.items():
        assert words in page.locator(f"#{name} b").inner_text()
        assert page.locator(f"#{name} svg").bounding_box()["height"] > 40
    parts = {f"decode: {part}" for part in ("attention", "feed-forward", "output head")}
    assert parts <= set(page.locator("#ops text").all_text_contents())
