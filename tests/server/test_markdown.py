import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasrv.server.markdown import render

LINK = '<a href="https://a.example/x" target="_blank" rel="noopener noreferrer">i</a>'
MARKS = ["*", "**", "_", "`", "\n", "  ", "> ", "- ", "1. ", "# ", "[", "]", "<i>", "\\", "Z"]


@pytest.mark.parametrize(
    "text",
    [
        "2**3 is 8 and 3**2 is 9",
        "a*b*c, (a+b)**2 and x**(y), 2 * 3 * 4",
        "a_b_c, __init__ and __name__, f(*args, **kwargs)",
        "def f(x):\n    if x:\n\treturn 1",
        "[a](javascript:b)",
        r"C:\Users\me\.ssh, C:\_new\#1\*.txt and \\host\share\$x",
        r"\d+\.\d+ and \(x\)",
    ],
)
def test_code_in_prose_stays_as_written(text):
    assert render(text) == f"<p>{text}</p>\n"


@pytest.mark.parametrize(
    ("text", "html"),
    [
        (
            "**a** *b*, __c d__, 日**本**語",
            "<p><strong>a</strong> <em>b</em>, <strong>c d</strong>, 日<strong>本</strong>語</p>",
        ),
        ("if a:\n    b\n\n    c", '<p>if a:    b</p><pre tabindex="0"><code>    c</code></pre>'),
        (r"\*a\* snake\_case\_name", "<p>*a* snake_case_name</p>"),
        ("3. a\r\n4. c", '<ol start="3"><li><p>a</p></li><li><p>c</p></li></ol>'),
        ("```c\n# <i>", '<pre tabindex="0"><code># &lt;i&gt;</code></pre>'),
        ("a|\n-|\n1|", "<table><thead><tr><th>a</th></tr></thead><tbody><tr><td>1</td></tr></tbody></table>"),
        ("![i](https://a.example/x) [i](https://a.example/x)", f"<p>{LINK} {LINK}</p>"),
    ],
)
def test_markdown(text, html):
    assert render(text).replace("\n", "") == html


@given(st.lists(st.sampled_from(MARKS), max_size=40).map("".join))
def test_words_are_kept_and_html_is_text(text):
    html = render(text)
    assert "<i>" not in html
    assert "```" in text or re.sub("<[^>]*>", "", html).count("Z") == text.count("Z")


@pytest.mark.parametrize(
    "text",
    [
        "[a]: https://a.example/" + "x" * 60_000 + "\n\n" + "[a] " * 2000,
        '[a]: https://a.example/ "' + "x" * 60_000 + '"\n\n' + "![a] " * 2000,
        ("|a" * 250 + "\n" + "|-" * 250 + "\n" + "b\n" * 250 + "\n") * 80,
    ],
    ids=["link", "image", "tables"],
)
def test_html_stays_in_proportion_to_its_text(text):
    assert len(text) <= len(render(text)) < 2 * len(text)


def test_a_definition_may_be_used_often():
    assert render("[i]: https://a.example/x\n\n" + "See [i]. " * 500).count(LINK) == 500
