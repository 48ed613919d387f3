"""Random scenes, which lean toward the values at which a comparison is likely to go wrong."""

import os
import random
from functools import cache

from pytest_d4r.model import FORMATS
from tests.judge import oracle
from tests.judge.oracle import TYPES, UNWRITTEN, Allowance, Float
from tests.judge.scenes import Image, Scene, Span

EFFORT = int(os.environ.get("ORACLE_EFFORT", "1"))  # multiplies the number of scenes
ALLOWANCES = (
    Allowance(ulp=1),
    Allowance(ulp=3, any_nan=True),
    Allowance(abs=2),
    Allowance(abs=2**-7),
    Allowance(rel=0.25),
    Allowance(abs=0.5, rel=2**-9),
    Allowance(any_nan=True),
)
# An element type, a texel format's code, or None for bytes with no type.
SUBJECTS = (*TYPES, *FORMATS, None)


@cache
def edges(type_name):
    kind = TYPES[type_name or "u8"]
    sign = 2 ** (kind.width - 1)
    fill = int("A5" * (kind.width // 8), 16)
    if not isinstance(kind, Float):
        return (0, 1, 2, 4, 5, sign - 2, sign - 1, sign, sign + 1, fill, 2 * sign - 2, 2 * sign - 1)
    normal = 2**kind.fraction_bits
    one = sign // 2 - normal
    infinity = sign - normal
    positive = (0, 1, normal, one - 2, one - 1, one, one + 1, infinity - 1, infinity, sign - 1)
    negative = (0, 1, one, infinity - 1, infinity, sign - 1)
    return (*positive, *(sign + each for each in negative))


class Chance(random.Random):
    def bits(self, output, index):
        if self.random() < 0.3:
            return 0
        limit = 2 ** output.width_of(index)
        return self.choice([self.choice(edges(output.type)), self.randrange(limit)]) % limit

    def near(self, output, index):
        """What a device might leave in place of an expected element."""
        expected = output.expected[index]
        limit = 2 ** output.width_of(index)
        choices = [
            expected,
            (expected + self.choice([-4, -2, -1, 1, 2, 4])) % limit,
            (expected + self.choice([-1, 1])) % limit,
            expected ^ (limit // 2),
            self.bits(output, index),
            UNWRITTEN if output.hides_stores else output.before[index],
        ]
        bits = self.choice(choices)
        if oracle.is_on_the_line(output.type, expected, bits, output.allowance):
            return expected
        return bits

    def output(self, subject):
        allowance = self.choice(ALLOWANCES) if subject and self.random() < 0.3 else None
        if subject in FORMATS:
            channels = FORMATS[subject].channels or self.choice([1, 2, 4])
            width = self.randint(1, 3)
            count = width * self.randint(1, 2) * channels
            ignored = frozenset(each for each in range(channels) if self.random() < 0.1)
            output = Image(subject, [], width, channels, None, allowance, ignored)
        else:
            count = self.randint(1, 9)
            output = Span(subject, [], None, allowance, self.random() < 0.1, self.randrange(2))
        output.expected = [self.bits(output, index) for index in range(count)]
        if isinstance(output, Span) or self.random() < 0.25:
            output.before = [
                self.choice([bits, self.bits(output, index), self.bits(output, index)])
                for index, bits in enumerate(output.expected)
            ]
        return output

    def scene(self, subject):
        others = self.choices(SUBJECTS, k=self.choice([0, 0, 1, 2]))
        outputs = [self.output(each) for each in (subject, *others)]
        self.shuffle(outputs)
        return Scene(outputs)

    def changed(self, scene, side, count):
        """`side` with up to `count` elements drawn anew."""
        side = [list(values) for values in side]
        for _ in range(count):
            number = self.randrange(len(side))
            index = self.randrange(len(side[number]))
            side[number][index] = self.near(scene.outputs[number], index)
        return side


def scenes(subject, count):
    """Each with the source of chance that made it. They are the same in every run."""
    for number in range(count * EFFORT):
        chance = Chance(f"{subject} {number}")
        yield chance, chance.scene(subject)
