"""Element types, from the C++ signature in a kernel's name."""

from dataclasses import dataclass

from pytest_d4r.model import Element
from pytest_d4r.support.cxx_names import cxx_name, parameter_types
from pytest_d4r.support.cxx_types import CxxType, cxx_type


@dataclass(frozen=True)
class Pointee:
    element: Element
    is_in_table: bool = False  # the parameter points to pointers, which point to the numbers


def parameter_pointees(kernel: str, count: int) -> list[Pointee | None]:
    """For each of `count` parameters, the numbers that it points to, if their type is known."""
    return [_pointee(cxx_type(each)) for each in parameter_types(kernel, count)]


def short_name(kernel: str) -> str:
    """`ns::reduce` for `void ns::reduce<float, 256>(float*)`."""
    return cxx_name(kernel).template or kernel


def _pointee(parameter: CxxType) -> Pointee | None:
    if not parameter.element or parameter.pointers not in (1, 2):
        return None
    return Pointee(parameter.element, is_in_table=parameter.pointers == 2)
