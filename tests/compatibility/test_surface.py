import json

from tests.compatibility.surface import RECORD, breaks, surface


def test_nothing_that_was_released_is_broken():
    assert list(breaks(json.loads(RECORD.read_text()), surface())) == []


def test_every_addition_is_deliberate():
    assert surface() == json.loads(RECORD.read_text()), "to keep it for ever: python -m tests.compatibility.surface"


def test_each_kind_of_break_is_noticed():
    released = {"f": ["0:a!", "1:b"], "g": [], "h": ["x!"]}
    present = {"f": ["0:a!", "1:c!", "2:b"], "h": ["x", "y"]}
    assert list(breaks(released, present)) == ["f has lost 1:b", "f now requires 1:c!", "g is gone"]
