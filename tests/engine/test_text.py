from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from llamasrv.engine.output.detokenizer import Detokenizer, StopStrings


def pieces(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in pairwise(edges)]


def stream(parts, stops=()):
    text, out = Detokenizer(StopStrings(stops)), []
    for part in parts:
        out.append(text.feed(part))
        if text.stopped_at is not None:
            return out
    return [*out, text.feed(b"", final=True)]


@given(st.text().map(str.encode) | st.binary(), st.lists(st.integers(0, 99)))
def test_chunks_join_into_the_whole_text(data, cuts):
    assert "".join(stream(pieces(data, cuts))) == data.decode(errors="replace")


@given(st.text("ab🦩"), st.text("ab🦩", min_size=1, max_size=4), st.lists(st.integers(0, 99)))
def test_the_text_ends_before_a_stop_however_it_is_cut(text, stop, cuts):
    assert "".join(stream(pieces(text.encode(), cuts), [stop])) == text.partition(stop)[0]


def test_the_earliest_stop_wins():
    assert stream([b"one two three"], ["three", "two"]) == ["one "]


def test_only_what_could_begin_a_stop_is_held_back():
    assert stream([b"a <", b"e", b"x <e"], ["<end>"]) == ["a ", "", "<ex ", "<e"]
