"""Text from a file is escaped in every `repr` and error message."""

import re

import numpy as np
import pytest

import gpuweights as gw
from tests.support.environment import DATA, import_or_skip
from tests.support.inputs import make_random_array
from tests.support.mat_files import encode_mat, make_cell, make_dag, make_dag_layer

ESCAPE = "\x1b"


def collect_messages(data):
    """Return the reprs and the error messages of loading `data` and of invalid calls."""
    messages = []

    def attempt(function, *arguments, **options):
        try:
            result = function(*arguments, **options)
            messages.append(repr(result))
        except (gw.Error, KeyError, TypeError) as error:
            messages.append(str(error))
            return None
        return result

    attempt(gw.load, data, names="missing")
    attempt(gw.load_model, data, outputs="missing")
    if model := attempt(gw.load_model, data):
        messages.extend(map(str, model.inputs))
        for inputs in (
            [],
            [make_random_array(1)],
            [make_random_array(1, 2, 1, 1)],
            [make_random_array(1, 1, 1, 1)],
            [np.arange(2)],
        ):
            attempt(model, *inputs)
    return messages


@pytest.mark.parametrize(
    "variables",
    [
        make_dag(
            [
                make_dag_layer(
                    f"c{ESCAPE}", "dagnn.Conv", [f"x{ESCAPE}"], [f"y{ESCAPE}"], [f"w{ESCAPE}"]
                )
            ],
            **{f"w{ESCAPE}": make_random_array(3, 3, 1, 3)},
        ),
        make_dag([make_dag_layer("c", "dagnn.Conv", ["x"], ["y"], [f"w{ESCAPE}"])]),
        {"layers": make_cell([{"type": f"own{ESCAPE}"}])},
        {"layers": make_cell([{"type": "pool", "method": ESCAPE}])},
        {"layers": make_cell([{"type": "pool", "name": ESCAPE, "stride": ESCAPE}])},
        {f"net{ESCAPE}{n}": {"layers": make_cell([{"type": "relu"}])} for n in range(2)},
    ],
)
def test_mat_text_is_escaped(variables):
    text = "\n".join(collect_messages(encode_mat(variables, "v5")))
    assert ESCAPE not in text
    assert r"\x1b" in text


def test_mindir_text_is_escaped():
    import_or_skip("google.protobuf")
    original = (DATA / "mindir/dynamic/dynamic.mindir").read_bytes()
    words = sorted(set(re.findall(rb"[A-Za-z_]{4,}|(?<=:)x", original)))
    text = "\n".join(
        message
        for word in words
        for message in collect_messages(original.replace(word, word[:-1] + ESCAPE.encode()))
    )
    assert ESCAPE not in text
    assert r"\x1b" in text
