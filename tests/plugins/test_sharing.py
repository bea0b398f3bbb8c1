from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualrl_plugins.core.sharing import is_shareable, split_arguments

type Speed = Literal["fast", "slow"]
NUMBERS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(),
    lambda inner: st.lists(inner) | st.dictionaries(st.integers(), inner),
    max_leaves=5,
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(NUMBERS, st.text(max_size=3))
def test_numbers_are_shared_until_text_joins_them(numbers, text):
    assert is_shareable(numbers)
    for mixed in (text, [numbers, (text,)], {text: numbers}, {1: {2: text}}):
        assert not is_shareable(mixed)


@pytest.mark.parametrize("value", [Path("log"), b"key", np.array(["key"]), np.str_("key"), object(), {"a"}])
def test_text_in_any_form_is_withheld(value):
    assert split_arguments({"size": np.arange(2), "dsn": value})[1] == ["dsn"]


def test_only_the_choices_that_the_owner_lists_are_shared():
    @dataclass
    class Part:
        speed: Speed | None = None
        other: Speed | str = "fast"
        token: str = "from the environment"

    arguments = {"speed": "slow", "other": "secret", "token": Part.token, "size": 3}
    assert split_arguments(arguments, Part) == ({"speed": "slow", "size": 3}, ["other", "token"])
