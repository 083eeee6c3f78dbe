"""The socket backend's parser, against any cutting of the stream and against garbage."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchkeel.rpc._backend import MAX_BYTES, MAX_PARTS
from torchkeel.rpc._backends.socket import frames

messages = st.lists(st.lists(st.binary(max_size=40), min_size=1, max_size=4), max_size=5)


class TooLargeForTheTest(Exception):
    pass


def parse(stream, cuts, direct=False, room=1 << 20):
    def allocate(size):
        assert size <= MAX_BYTES
        if size > 1 << 20:
            raise TooLargeForTheTest
        if size > room:
            raise MemoryError
        return memoryview(bytearray(size))

    def borrow(segment, size):
        raise frames.FrameError("no descriptor")

    parser, found = frames.Parser(allocate, borrow, lambda start, _: [b"cut", start]), []
    while stream:
        count = min(cuts.pop() if cuts else len(stream), len(stream))
        if direct and parser.hole is not None:
            count = min(count, len(parser.hole))
            parser.hole[:count] = stream[:count]
            found += parser.filled(count)
        else:
            found += parser.feed(stream[:count])
        stream = stream[count:]
    return [[bytes(part) for part in message] for message in found]


def encode(sent):
    return b"".join(piece for message in sent for piece in frames.encode(message))


@settings(max_examples=200)
@given(messages, st.lists(st.integers(1, 30)), st.booleans())
def test_messages_survive_any_cutting(sent, cuts, direct):
    assert parse(encode(sent), cuts, direct) == sent


@given(messages, st.lists(st.integers(1, 30)), st.integers(0, 200))
def test_a_message_without_room_spoils_no_other(sent, cuts, room):
    found = parse(encode([*sent, [b""]]), cuts, room=room)
    for before, after in zip([*sent, [b""]], found, strict=True):
        assert after in (before, [b"cut", before[0]])
        assert after == before or max(len(before[0]), 64 * len(before[1:])) > room


@settings(max_examples=200)
@given(
    messages,
    st.lists(st.tuples(st.integers(0, 300), st.binary(max_size=9))),
    st.lists(st.integers(1, 30)),
)
def test_a_damaged_stream_is_refused_or_parsed_without_inventing_bytes(sent, damage, cuts):
    stream = bytearray(encode(sent))
    for start, junk in damage:
        stream[start : start + len(junk)] = junk
    try:
        found = parse(bytes(stream), cuts)
    except (frames.FrameError, TooLargeForTheTest):
        return
    assert len(encode(found)) <= len(stream)
    assert all(part in stream for message in found for part in message)


@pytest.mark.parametrize(
    "stream",
    [
        frames.PREFIX.pack(0, 0, MAX_BYTES + 1),
        frames.PREFIX.pack(MAX_PARTS, 0, 1),
        frames.PREFIX.pack(0, 5, 1),
        frames.PREFIX.pack(2, 0, 1) + MAX_BYTES.to_bytes(8, "little") * 2,
    ],
)
def test_an_oversized_frame_is_refused_before_anything_is_allocated(stream):
    with pytest.raises(frames.FrameError):
        parse(stream, [])
