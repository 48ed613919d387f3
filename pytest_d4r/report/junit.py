"""A result's figures as JUnit properties."""

import msgspec

from pytest_d4r.judge.result import Result

_OF_RESULT = ("state", "direction", "profile", "compile_seconds", "kernel_seconds")
_OF_OUTPUT = ("differing", "measured", "max_abs", "max_ulp", "psnr", "nonfinite")
_OF_MOVEMENT = ("rose", "fell")


def properties(result: Result) -> list[tuple[str, object]]:
    pairs = [(f"d4r.{name}", getattr(result, name)) for name in _OF_RESULT]
    for output in result.outputs:
        pairs += [(f"d4r.{output.key}.{name}", getattr(output, name)) for name in _OF_OUTPUT]
    for movement in result.movements:
        pairs += [(f"d4r.{movement.key}.{name}", getattr(movement, name)) for name in _OF_MOVEMENT]
    return [(name, msgspec.to_builtins(value)) for name, value in pairs if value != ""]


def unfinished_junit(why: str) -> str:
    """A whole file with one error. `why` is text of ours, which needs no escaping."""
    return (
        '<?xml version="1.0" encoding="utf-8"?>'
        '<testsuites><testsuite name="pytest" errors="1" failures="0" skipped="0" tests="1">'
        f'<testcase classname="d4r" name="run"><error message="{why}"/></testcase>'
        "</testsuite></testsuites>\n"
    )
