"""Encodes float32 tensors in MindSpore's two formats, without a protobuf library."""


def _encode_varint(number):
    return (
        bytes([number])
        if number < 128
        else bytes([number & 127 | 128]) + _encode_varint(number >> 7)
    )


def _encode_field(number, value):
    if isinstance(value, int):
        return _encode_varint(number << 3) + _encode_varint(value)
    return _encode_varint(number << 3 | 2) + _encode_varint(len(value)) + value


def _encode_dims(array):
    return b"".join(_encode_field(1, size) for size in array.shape)


def encode_checkpoint(tensors):
    return b"".join(
        _encode_field(
            1,
            _encode_field(1, name.encode())
            + _encode_field(
                2,
                _encode_dims(array)
                + _encode_field(2, b"Float32")
                + _encode_field(3, array.tobytes()),
            ),
        )
        for name, array in tensors.items()
    )


def encode_mindir(tensors):
    """Return a model that has `tensors` as parameters, and no nodes."""
    parameters = (
        _encode_field(
            3,
            _encode_dims(array)
            + _encode_field(2, 1)
            + _encode_field(7, f"graph:{name}".encode())
            + _encode_field(9, array.tobytes()),
        )
        for name, array in tensors.items()
    )
    return (
        _encode_field(1, b"1.1")
        + _encode_field(2, b"MindSpore")
        + _encode_field(7, b"".join(parameters))
    )
