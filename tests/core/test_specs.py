import pytest
from hypothesis import given
from hypothesis import strategies as st

import unalike as ua
from unalike.core import spec
from unalike.study.catalogue import build_method, build_model


def test_a_plus_joins_only_before_a_name():
    assert spec.parse("fedprox:mu=1e+3+topk-ef:ratio=0.5,channel='a+b,c'") == [
        ("fedprox", {"mu": "1e+3"}),
        ("topk-ef", {"ratio": "0.5", "channel": "a+b,c"}),
    ]


def test_case_dashes_and_underscores_do_not_matter():
    typed = ua.methods.fedprox(mu=0.1) + ua.methods.topk_ef()
    assert build_method("FedProx:MU=0.1 + TOPK_EF") == typed
    assert str(typed) == "fedprox:mu=0.1+topk-ef:ratio=0.01,channel=model,direction=up"


def test_a_list_is_written_with_x():
    assert build_model("mlp:hidden=20x10").spec == ua.models.mlp(hidden=[20, 10]).spec


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fedprx", "Did you mean fedprox"),
        ("fedprox:m=1", "Did you mean mu"),
        ("fedprox:mu=-1", "mu must be a number at least 0, not '-1'"),
        ("fedprox:mu=nan", "mu must be a number"),
        ("fedprox:mu", "mu"),
        ("fedprox:mu=1,mu=2", "twice"),
        ("fedprox:mu='1", "quote"),
        ("", "name"),
        ("x" * 20_000, "10,000 characters"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(ua.InputError, match=message):
        build_method(text)


def test_typed_objects_are_checked_like_specs():
    with pytest.raises(ua.InputError, match="at least 0"):
        ua.methods.fedprox(mu=-1)


@given(st.text("fedprox:mu=1+,'\" .e-", max_size=24))
def test_any_text_is_a_method_or_an_input_error(text):
    try:
        method = build_method(text)
    except ua.InputError as error:
        assert str(error)
    else:
        assert build_method(str(method)) == method
