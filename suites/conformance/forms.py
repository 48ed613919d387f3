"""Every form, as the recipe's launches."""

from . import control, conversions, floats, images, integers, matrices, memory, warps

FAMILIES = (integers, floats, conversions, warps, memory, control, images, matrices)


def launches(seed=0, scale=1, only=""):
    """A `[matrix]` can give other operands (`seed`), more of them (`scale`), or fewer forms."""
    for family in FAMILIES:
        for form in family.forms():
            if only in form.name:
                yield form.launch(seed, scale)
