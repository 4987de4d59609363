"""Renders a model's Markdown as sanitized HTML, for the chat page."""

from __future__ import annotations

import re
from collections.abc import Sequence
from html import escape
from textwrap import indent

import nh3
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

# CommonMark reads these as emphasis, and a model means them as they stand: 2**3, a*(b+c), __init__.
_CODE_IN_PROSE = re.compile(r"(?<=[\w)\]])\*{1,2}(?=[\w(\[])|(?<!\w)__[a-z]+(?:_[a-z]+)*__", re.ASCII)
# A model escapes little but these. Any other backslash is part of a path, a pattern or a formula.
_ESCAPE = re.compile(r"\\[*_`|#~$]")
_PATH = re.compile(r"(?<!\S)\W*[A-Za-z]:(?:\\\S*)?\Z|\\[^\W_]\S*\Z")
_MAX_PATH = 260
_TAGS = {
    *("p", "h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "ul", "ol", "li", "pre", "hr", "br"),
    *("table", "thead", "tbody", "tr", "th", "td", "a", "code", "em", "strong", "s"),
}
# One link's definition may be used any number of times, and a table's rows are filled up with empty cells.
_MAX_GROWTH, _SLACK = 4, 10_000


class _TooLargeError(Exception):
    """The HTML would be many times the size of the text."""


def _limit_tokens(state: StateBlock, *_: object) -> bool:
    if len(state.tokens) > len(state.src) + _SLACK:
        raise _TooLargeError
    return False


def _keep_code_in_prose(state: StateInline, silent: bool) -> bool:
    if not (found := _CODE_IN_PROSE.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def _keep_backslash(state: StateInline, silent: bool) -> bool:
    at = state.pos
    if state.src[at] != "\\":
        return False
    if _ESCAPE.match(state.src, at) and not _PATH.search(state.src, max(0, at - _MAX_PATH), at):
        return False
    if not silent:
        state.pending += "\\"
    state.pos += 1
    return True


def _keep_indentation(state: StateCore) -> None:
    """Make the page show unfenced code as it was written. It preserves white space in paragraphs."""
    for token in state.tokens:
        token.hidden = False  # A tight list's items would otherwise have no paragraphs.
        if token.type == "code_block":
            token.content = indent(token.content, "    ")


def _image_as_link(_renderer: object, tokens: Sequence[Token], index: int, *_: object) -> str:
    """Link to an image. Loading it would tell its host what the model wrote."""
    address = str(tokens[index].attrs["src"])
    return f'<a href="{escape(address)}">{escape(tokens[index].content or address)}</a>'


# The newline rule would strip the indentation of a paragraph's later lines.
_parser = MarkdownIt("js-default").disable("newline")
_parser.inline.ruler.before("emphasis", "code_in_prose", _keep_code_in_prose)
_parser.inline.ruler.before("escape", "backslash", _keep_backslash)
# A table asks the rules that can end a block quote whether each of its rows ends it.
_parser.block.ruler.before("table", "limit", _limit_tokens, {"alt": ["blockquote"]})
_parser.core.ruler.push("indentation", _keep_indentation)
_parser.add_render_rule("image", _image_as_link)


def render(text: str) -> str:
    """Return `text` as HTML. HTML in it stays text, and links may lead only to the web and to mail.

    A text that would grow out of proportion is shown as it was written.
    """
    try:
        tokens = _parser.parse(text)
        links = (child for token in tokens for child in token.children or ())
        if sum(len(str(value)) for link in links for value in link.attrs.values()) > _MAX_GROWTH * len(text) + _SLACK:
            raise _TooLargeError
        html = _parser.renderer.render(tokens, _parser.options, {})
    except _TooLargeError:
        html = f"<pre>{escape(text)}</pre>"
    return nh3.clean(
        html,
        tags=_TAGS,
        attributes={"a": {"href"}, "ol": {"start"}},
        url_schemes={"http", "https", "mailto"},
        url_relative="deny",
        set_tag_attribute_values={"a": {"target": "_blank"}, "pre": {"tabindex": "0"}},
    )
