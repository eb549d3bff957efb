"""Format detection."""

import json

import pytest

import gpuweights as gw


@pytest.mark.parametrize("indent", [b"", b" \n"])
def test_safetensors_whose_header_length_resembles_wts_header_is_detected(indent):
    length_bytes = b"1\n\1" + bytes(5)
    header = indent + json.dumps({"__metadata__": {"key": "value"}}).encode()
    with gw.open(length_bytes + header.ljust(int.from_bytes(length_bytes, "little"))) as file:
        assert (file.format, file.metadata) == ("safetensors", {"key": "value"})


def test_external_data_for_other_format_is_value_error():
    with pytest.raises(ValueError, match=r"weights= is for MindIR.* is wts"):
        gw.load(b"1\nw 1 00000000\n", weights=b"")
