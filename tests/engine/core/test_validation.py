"""Settings are checked alike from Python and from the command line."""

import pickle
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pytest
from typer import Typer
from typer.testing import CliRunner

from slidewise.cli.settings_options import Offer, expand_settings
from slidewise.engine import Notice, Observer, Runtime, Settings, SlidewiseError
from slidewise.engine.core.validation import setting, settings_class


@settings_class
class Example:
    """An example."""

    draws: int = setting(5, "Number of draws.", low=1, high=10)
    rate: float | None = setting(None, "The rate.", low=0, flags="--lr")
    fast: bool = setting(True, "Go fast.")
    mode: Literal["a", "b"] = setting("a", "The mode.")
    ks: tuple[int, ...] = setting((1, 3), "Neighbours.", low=1)
    tables: tuple[str | Path, ...] = setting((), "Tables.", flags="--table")
    column: str | None = setting(None, "The column.")
    map: dict[str, str] = setting({}, "Renamed classes.")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"draws": 2.5}, "draws must be a whole number, not 2.5"),
        ({"draws": "3"}, "draws must be a whole number, not '3'"),
        ({"draws": True}, "draws must be a whole number, not True"),
        ({"draws": None}, "draws must be a whole number, not None"),
        ({"draws": float("inf")}, "draws must be a whole number"),
        ({"draws": 11}, "draws must be between 1 and 10, not 11"),
        ({"rate": float("nan")}, "rate must be at least 0, not nan"),
        ({"fast": "false"}, "fast must be true or false, not 'false'"),
        ({"mode": "c"}, "mode must be one of a, b, not 'c'"),
        ({"ks": [1, 0]}, "ks must be at least 1, not 0"),
        ({"column": 3}, "column must be text, not 3"),
        ({"map": ["a"]}, "OLD=NEW"),
        ({"map": ["a=b", "a=c"]}, "two values"),
    ],
)
def test_a_wrong_value_is_refused_by_name(given, message):
    with pytest.raises(SlidewiseError, match=message):
        Example(**given)


def test_text_is_not_taken_for_true():
    with pytest.raises(SlidewiseError, match="icc must be true or false"):
        Settings(icc="false")
    with pytest.raises(TypeError):
        Runtime("cpu")


def test_values_become_pythons_own():
    made = Example(
        draws=np.float32(2), rate=np.int64(1), fast=np.False_, ks=np.arange(1, 3), tables="a", map=">=5=high"
    )
    assert made == Example(draws=2, rate=1.0, fast=False, ks=(1, 2), tables=("a",), map={">=5": "high"})
    assert [type(value) for value in (made.draws, made.rate, made.fast, made.ks[0])] == [int, float, bool, int]
    assert "draws: Number of draws." in Example.__doc__


def invoke(*arguments):
    app = Typer()
    calls = []

    @app.command()
    @expand_settings
    def command(name: str, example: Example, runtime: Annotated[Runtime, Offer(only=("device",))]) -> None:
        calls.append((name, example, runtime))

    return CliRunner().invoke(app, ["x", *arguments]), calls


def test_each_field_is_an_option():
    assert invoke()[1] == [("x", Example(), Runtime())]
    typed = "--lr 0.5 --no-fast --mode b --ks 2,4 --table p --table q --column c --map a=b --device cpu"
    expected = Example(rate=0.5, fast=False, mode="b", ks=(2, 4), tables=("p", "q"), column="c", map={"a": "b"})
    assert invoke(*typed.split())[1] == [("x", expected, Runtime(device="cpu"))]
    assert "Number of draws." in invoke("--help")[0].output
    assert invoke("--threads", "2")[0].exit_code == 2


def test_two_values_for_one_text_are_refused():
    result, calls = invoke("--column", "a", "--column", "b")
    assert result.exit_code == 2 and "takes one value" in result.output and not calls


def test_a_warning_keeps_its_code_between_processes_and_in_the_log(caplog):
    warning = pickle.loads(pickle.dumps(Notice("out-of-focus", "It is 100% blurred.")))
    Observer().warn(warning)
    assert [(record.code, record.getMessage()) for record in caplog.records] == [("out-of-focus", warning)]
