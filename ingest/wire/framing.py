"""Protobuf's tags and lengths."""

VARINT, FIXED64, DELIMITED, START_GROUP, END_GROUP, FIXED32 = range(6)
MOST_VARINT_BYTES = 10


def varint(number: int) -> bytes:
    if number < 0x80:
        return bytes((number,))
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def read_varint(buffer: bytes, start: int) -> tuple[int, int]:
    """The number at `start` and the position after it. IndexError if cut off, ValueError if overlong."""
    if (number := buffer[start]) < 0x80:
        return number, start + 1
    if (second := buffer[start + 1]) < 0x80:
        return number - 0x80 | second << 7, start + 2
    number = 0
    for count in range(MOST_VARINT_BYTES):
        byte = buffer[start + count]
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, start + count + 1
    raise ValueError("a number is longer than ten bytes")


def field_header(number: int, length: int) -> bytes:
    """What comes before the `length` bytes of a delimited field."""
    return varint(number << 3 | DELIMITED) + varint(length)
