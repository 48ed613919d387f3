"""Machine code to instructions, and instructions to the text that LLVM's assembler reads.

The first word's top bits choose an encoding, which says where the fields lie. The opcode gives the
name, and the name's signature says which fields are operands, and of what type.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from pytest_d4r.devices.emulator.faults import IllegalInstruction, Unjudged
from pytest_d4r.devices.emulator.opcodes import opcodes, signature

LONGEST = 16  # bytes of an instruction

# The codes of operands. Those below 128 are scalar registers.
VCC = 106
FIRST_TTMP = 108
NULL = 124
M0 = 125
EXEC = 126
SHARED_BASE = 235
PRIVATE_BASE = 237
SCC = 253
LITERAL = 255
FIRST_VGPR = 256
INLINE_INTEGERS = {128 + n: n for n in range(65)} | {192 + n: -n for n in range(1, 17)}
INLINE_FLOATS = dict(enumerate((0.5, -0.5, 1.0, -1.0, 2.0, -2.0, 4.0, -4.0), 240))
INLINE_FLOATS[248] = 0.15915494309189532  # 1 / 2π
_DPP8, _DPP8_FETCHING_INACTIVE, _DPP16 = 233, 234, 250
_NAMES = {
    VCC: "vcc_lo",
    VCC + 1: "vcc_hi",
    NULL: "null",
    M0: "m0",
    EXEC: "exec_lo",
    EXEC + 1: "exec_hi",
    SHARED_BASE: "src_shared_base",
    PRIVATE_BASE: "src_private_base",
    SCC: "src_scc",
}
# The names and coordinates of an image's dimensions.
DIMENSIONS = {0: ("1D", 1), 1: ("2D", 2), 2: ("3D", 3), 4: ("1D_ARRAY", 2), 5: ("2D_ARRAY", 3)}

# Each encoding's leading bits, its words, and its fields as `name=lowest bit:bits`. A minus marks
# a signed field. The first that matches is taken.
_FLAT_11 = "op=18:7 offset=0:-13 returns=14:1 addr=32:8 data=40:8 saddr=48:7 sve=55:1 dst=56:8"
_FLAT_12 = "op=14:8 saddr=0:7 dst=32:8 sve=49:1 returns=52:1 data=55:8 addr=64:8 offset=72:-24"
_IMAGE_12 = """op=14:8 dim=0:3 r128=4:1 d16=5:1 a16=6:1 dmask=22:4 data=32:8 resource=41:9
    addr0=64:8 addr1=72:8 addr2=80:8 addr3=88:8"""
_VOP3_SOURCES = "dst=0:8 clamp=15:1 src0=32:9 src1=41:9 src2=50:9 neg=61:3"
_ALU_ENCODINGS = [
    ("sop1", "101111101", 1, "op=8:8 dst=16:7 src0=0:8"),
    ("sopc", "101111110", 1, "op=16:7 src0=0:8 src1=8:8"),
    ("sopp", "101111111", 1, "op=16:7 imm=0:-16"),
    ("sopk", "1011", 1, "op=23:5 dst=16:7 src0=16:7 imm=0:-16"),
    ("sop2", "10", 1, "op=23:7 dst=16:7 src0=0:8 src1=8:8"),
    ("vop1", "0111111", 1, "op=9:8 dst=17:8 src0=0:9"),
    ("vopc", "0111110", 1, "op=17:8 src0=0:9 vsrc1=9:8"),
    ("vop2", "0", 1, "op=25:6 dst=17:8 src0=0:9 vsrc1=9:8"),
    ("vop3", "110101", 2, f"op=16:10 abs=8:3 op_sel=11:4 sdst=8:7 omod=59:2 {_VOP3_SOURCES}"),
    ("vop3p", "11001100", 2, f"op=16:7 neg_hi=8:3 op_sel=11:3 hi2=14:1 hi=59:2 {_VOP3_SOURCES}"),
    ("vopd", "110010", 2, "op=22:4 src0=0:9 vsrc1=9:8 dst=56:8"),
    ("ds", "110110", 2, "op=18:8 offset=0:16 gds=17:1 addr=32:8 data=40:8 data1=48:8 dst=56:8"),
]
_SECOND_OF_VOPD = "op=17:5 src0=32:9 vsrc1=41:8 dst=49:7"
_MEMORY_ENCODINGS = {
    11: [
        ("smem", "111101", 2, "op=18:8 base=0:6 dst=6:7 offset=32:-21 soffset=57:7"),
        ("flat", "110111" + "." * 8 + "00", 2, _FLAT_11),
        ("scratch", "110111" + "." * 8 + "01", 2, _FLAT_11),
        ("global", "110111" + "." * 8 + "10", 2, _FLAT_11),
        (
            "buffer",
            "111000",
            2,
            """op=18:8 offset=0:12 returns=14:1 addr=32:8 data=40:8 resource=48:5 tfe=53:1
            offen=54:1 idxen=55:1 soffset=56:8""",
        ),
        (
            "image",
            "111100",
            2,
            """op=18:8 nsa=0:1 dim=2:3 unorm=7:1 dmask=8:4 r128=15:1 a16=16:1 d16=17:1 addr0=32:8
            data=40:8 resource=48:5 tfe=53:2 sampler=58:5 addr1=64:8 addr2=72:8 addr3=80:8""",
        ),
        ("typed buffer", "111010", 2, "op=15:4"),
    ],
    12: [
        ("smem", "111101", 2, "op=13:6 base=0:6 dst=6:7 offset=32:-24 soffset=57:7"),
        ("flat", "11101100", 3, _FLAT_12),
        ("scratch", "11101101", 3, _FLAT_12),
        ("global", "11101110", 3, _FLAT_12),
        (
            "buffer",
            "110001",
            3,
            """op=14:8 soffset=0:7 tfe=22:1 data=32:8 resource=41:9 returns=52:1 offen=62:1
            idxen=63:1 addr=64:8 offset=72:24""",
        ),
        ("image", "110100", 3, f"{_IMAGE_12} tfe=55:1"),
        ("sample", "111001", 3, f"{_IMAGE_12} tfe=3:1 unorm=13:1 sampler=55:9"),
    ],
}
_GRAPHICS_ENCODINGS = [
    ("export", "111110", 2, "op=4:6"),
    ("interpolation", "11001101", 2, "op=16:7"),
    ("parameter", "11001110", 1, "op=20:2"),
]
_DPP16_FIELDS = """src0=0:8 dpp=8:9 fetch_inactive=18:1 bound_ctrl=19:1 neg0=20:1 abs0=21:1
    neg1=22:1 abs1=23:1 bank_mask=24:4 row_mask=28:4"""


@cache
def bits_of(type_: str) -> int:
    return 32 if type_ == "mask" or type_.startswith("pk_") else int(type_.lstrip("biuf"))


@dataclass(frozen=True)
class Operand:
    """`high` chooses the upper half of a register. An operand that is not `shown` is implied."""

    code: int
    type: str
    literal: int = 0
    high: bool = False
    negated: bool = False
    absolute: bool = False
    shown: bool = True

    @property
    def bits(self) -> int:
        return bits_of(self.type)

    @property
    def words(self) -> int:
        return max(self.bits // 32, 1)

    @property
    def is_vector(self) -> bool:
        return self.code >= FIRST_VGPR

    def __str__(self) -> str:
        text = self._plain()
        if self.absolute:
            text = f"|{text}|"
        if self.negated:
            return f"-{text}" if self.is_vector or self.absolute else f"neg({text})"
        return text

    def _plain(self) -> str:
        code = self.code
        if code == LITERAL:
            return hex(self.literal)
        if code in INLINE_INTEGERS or code in INLINE_FLOATS:
            return str((INLINE_INTEGERS | INLINE_FLOATS)[code])
        if code in _NAMES:
            return _NAMES[code].removesuffix("_lo" * (self.words > 1))
        if NULL < code < FIRST_VGPR:
            return f"operand{code}"
        file, first = ("v", FIRST_VGPR) if self.is_vector else ("s", 0)
        if FIRST_TTMP <= code < NULL:
            file, first = "ttmp", FIRST_TTMP
        if self.words > 1:
            return f"{file}[{code - first}:{code - first + self.words - 1}]"
        return f"{file}{code - first}" + ".h" * self.high


OFF = Operand(NULL, "u32")  # an address that an instruction does without


@dataclass(frozen=True)
class Instruction:
    """`second` is the other half of a dual instruction."""

    name: str
    encoding: str
    generation: int
    size: int
    fields: Mapping[str, int] = field(repr=False)
    destinations: tuple[Operand, ...] = ()
    sources: tuple[Operand, ...] = ()
    second: "Instruction | None" = None

    def __getitem__(self, name: str) -> int:
        """A field that the encoding lacks is 0."""
        return self.fields.get(name, 0)

    def __str__(self) -> str:
        name = self.name.replace("v_", "v_dual_", self.encoding == "vopd")
        text = " ".join([name, ", ".join(_operand_texts(self)), *_modifier_texts(self)]).strip()
        return f"{text} :: {self.second}" if self.second else text


def decode(code: bytes, generation: int) -> Instruction:
    """The instruction that `code` starts with."""
    bits = int.from_bytes(code[:LONGEST], "little")
    if not (found := _encoding(bits >> 16 & 0xFFFF, generation)):
        raise IllegalInstruction(f"{bits & 0xFFFFFFFF:#010x} is no instruction")
    encoding, _, words, layout = found
    fields = _fields(bits, layout)
    if encoding == "image" and generation == 11 and fields["op"] in opcodes(11)["sample"]:
        encoding = "sample"  # RDNA3 has one encoding for both
    bare = _named(encoding, generation, 4 * words, fields, code)
    if encoding == "vopd":
        instruction = _dual(bare, bits, code)
    elif encoding.startswith(("sop", "vop")):
        instruction = _alu(bare, bits >> 32 * words)
    else:
        instruction = _MEMORY_DECODERS[encoding](bare)
    if instruction.size > len(code):
        raise IllegalInstruction("the code ends in the middle of an instruction")
    return instruction


@cache
def _encoding(leading: int, generation: int) -> tuple[str, str, int, str] | None:
    encodings = [*_ALU_ENCODINGS, *_MEMORY_ENCODINGS[generation], *_GRAPHICS_ENCODINGS]
    return next((each for each in encodings if re.match(each[1], f"{leading:016b}")), None)


def _named(
    encoding: str, generation: int, size: int, fields: dict[str, int], code: bytes
) -> Instruction:
    name = opcodes(generation).get(encoding, {}).get(fields["op"])
    if not name:
        raise Unjudged(
            f"the emulator does not know the {encoding.upper()} instruction with opcode "
            f"{fields['op']} (bytes {code[:size].hex(' ')})"
        )
    return Instruction(name, encoding, generation, size, fields)


@cache
def _layout(text: str) -> list[tuple[str, int, int]]:
    found = re.findall(r"(\w+)=(\d+):(-?\d+)", text)
    return [(name, int(lowest), int(width)) for name, lowest, width in found]


def _fields(bits: int, layout: str) -> dict[str, int]:
    fields = {}
    for name, lowest, width in _layout(layout):
        value = (bits >> lowest) & ((1 << abs(width)) - 1)
        is_negative = width < 0 and value >> (-width - 1)
        fields[name] = value - (1 << -width) if is_negative else value
    return fields


def _dual(first: Instruction, bits: int, code: bytes) -> Instruction:
    fields = _fields(bits, _SECOND_OF_VOPD)
    fields["dst"] = 2 * fields["dst"] + (~first["dst"] & 1)  # one is even, and the other odd
    second = _alu(_named("vopd", first.generation, 8, fields, code), bits >> 64)
    first = _alu(first, bits >> 64)
    return replace(first, second=second, size=max(first.size, second.size))


def _alu(bare: Instruction, following: int) -> Instruction:
    """The word that follows is a literal or the controls of DPP, if an operand says so."""
    if bare.encoding == "sopp":
        return bare
    following &= 0xFFFFFFFF
    fields = dict(bare.fields)
    has_extra_word = bare.name == "s_setreg_imm32_b32"
    fields["literal"] = following
    if "vsrc1" in fields:
        fields["src1"] = FIRST_VGPR + fields["vsrc1"]
    if bare.name.startswith("v_") and fields["src0"] in (_DPP8, _DPP8_FETCHING_INACTIVE, _DPP16):
        fields |= _dpp_fields(bare, following)
        has_extra_word = True
    written, read = signature(bare.name, bare.generation)
    if bare.encoding == "vop3p":
        fields["op_sel_hi"] = fields["hi"] | fields["hi2"] << 2
    if bare.name.startswith("v_fma_mix"):
        read = ["pk_f16" if fields["op_sel_hi"] >> at & 1 else "f32" for at in range(3)]
    if "mask" in written[1:]:
        fields["abs"] = fields["op_sel"] = 0  # the second destination lies in their bits
    bare = replace(bare, fields=fields)
    destinations = tuple(_destination(bare, at, word) for at, word in enumerate(written))
    sources = tuple(_sources(bare, read, destinations))
    has_extra_word |= any(
        source.code == LITERAL and not word.startswith("imm:")
        for source, word in zip(sources, read, strict=True)
    )
    size = bare.size + 4 * has_extra_word
    return replace(bare, destinations=destinations, sources=sources, size=size)


def _dpp_fields(bare: Instruction, word: int) -> dict[str, int]:
    if bare["src0"] == _DPP16:
        fields = _fields(word, _DPP16_FIELDS)
        if bare.size == 4:  # VOP3 has modifiers of its own
            fields["neg"] = fields["neg0"] | fields["neg1"] << 1
            fields["abs"] = fields["abs0"] | fields["abs1"] << 1
    else:
        fields = _fields(word, "src0=0:8 dpp8=8:24")
        fields["fetch_inactive"] = bare["src0"] == _DPP8_FETCHING_INACTIVE
    fields["src0"] += FIRST_VGPR
    return fields


@cache
def _implied(word: str) -> Operand | None:
    if word.startswith("exec:"):
        return Operand(EXEC, word[5:], shown=False)
    implied = {"scc": Operand(SCC, "u32", shown=False), "vcc": Operand(VCC, "mask", shown=False)}
    return implied.get(word)


def _destination(bare: Instruction, at: int, word: str) -> Operand:
    if implied := _implied(word):
        return implied
    if word == "mask":
        return Operand(bare["sdst" if at else "dst"] if bare.encoding == "vop3" else VCC, word)
    if word.startswith("s:") or bare.name.startswith("s_"):
        return Operand(bare["dst"], word.removeprefix("s:"))
    is_high = bare.name == "v_fma_mixhi_f16" or bool(bare["op_sel"] & 8)
    return _half(bare, Operand(FIRST_VGPR + bare["dst"], word), is_high)


def _sources(
    bare: Instruction, words: list[str], destinations: tuple[Operand, ...]
) -> Iterator[Operand]:
    at = 0
    for word in words:
        kind, _, type_ = word.rpartition(":")
        if implied := _implied(word):
            yield implied
        elif word.startswith("="):
            yield replace(destinations[0], shown=False)
        elif kind == "k":
            yield Operand(LITERAL, type_, bare["literal"])
        elif kind == "imm":
            yield Operand(LITERAL, type_, bare["imm"] & (-1 if type_ == "i32" else 0xFFFF))
        elif word == "mask" and bare.encoding != "vop3":
            yield Operand(VCC, word, shown=bare.encoding != "vopd")
        else:
            # The modifiers of VOP3P mean what each of its instructions says.
            negated = bool(bare["neg"] >> at & 1) and bare.encoding != "vop3p"
            absolute = bool(bare["abs"] >> at & 1)
            operand = Operand(bare[f"src{at}"], word, bare["literal"], False, negated, absolute)
            yield _half(bare, operand, bool(bare["op_sel"] >> at & 1))
            at += 1


def _half(bare: Instruction, operand: Operand, is_selected: bool) -> Operand:
    """The short encodings choose a half with the top bit of the register's number."""
    if operand.bits != 16:
        return operand
    if bare.encoding in ("vop3", "vop3p"):
        return replace(operand, high=is_selected)
    if operand.code >= FIRST_VGPR + 128:
        return replace(operand, code=operand.code - 128, high=True)
    return operand


def _vgprs(number: int, words: int = 1) -> Operand:
    return Operand(FIRST_VGPR + number, f"b{32 * words}")


def data_bits(name: str) -> int:
    """What a lane moves at one address."""
    if formatted := re.search(r"format_(\w+)", name):
        return 32 * len(formatted[1])
    if "_pk_" in name:
        return 32
    return int(re.findall(r"_[biuf](\d+)", name)[-1])


def _data_words(name: str) -> int:
    return max(data_bits(name) // 32, 1)


def _moves_no_data(bare: Instruction) -> bool:
    return bare.name.endswith(("inv", "_wb", "_nop"))


def _scalar_load(bare: Instruction) -> Instruction:
    if _moves_no_data(bare):
        return bare
    loaded = Operand(bare["dst"], f"b{32 * _data_words(bare.name)}")
    sources = Operand(2 * bare["base"], "u64"), Operand(bare["soffset"], "u32")
    return replace(bare, destinations=(loaded,), sources=sources)


def _lds(bare: Instruction) -> Instruction:
    """The sources are the address and then the data."""
    name = bare.name
    if _moves_no_data(bare):
        return bare
    words = _data_words(name)
    sources = [_vgprs(bare["addr"])]
    if not re.search("load|swizzle", name):
        sources.append(_vgprs(bare["data"], words))
    if re.search("store_2addr|cmpstore|mskor", name):
        sources.append(_vgprs(bare["data1"], words))
    destinations = []
    if re.search("load|rtn|swizzle|permute", name):
        destinations.append(_vgprs(bare["dst"], words * (1 + ("2addr" in name))))
    return replace(bare, destinations=tuple(destinations), sources=tuple(sources))


def _data(bare: Instruction, result: int) -> tuple[tuple[Operand, ...], tuple[Operand, ...]]:
    """What a vector memory instruction loads, and what it stores."""
    words = _data_words(bare.name)
    if "load" in bare.name:
        return (_vgprs(result, words),), ()
    stored = _vgprs(bare["data"], words * (1 + ("cmpswap" in bare.name)))
    returns = "atomic" in bare.name and bare["returns"]
    return (_vgprs(result, words),) if returns else (), (stored,)


def _flat(bare: Instruction) -> Instruction:
    """The sources are the vector address, any data, and the scalar address."""
    if _moves_no_data(bare):
        return bare
    loaded, stored = _data(bare, bare["dst"])
    has_base = bare["saddr"] != NULL and bare.encoding != "flat"
    if bare.encoding == "scratch":
        address = _vgprs(bare["addr"]) if bare["sve"] else OFF
        base = Operand(bare["saddr"], "u32")
    else:
        address = _vgprs(bare["addr"], 1 if has_base else 2)
        base = Operand(bare["saddr"] if has_base else NULL, "u64", shown=bare.encoding != "flat")
    return replace(bare, destinations=loaded, sources=(address, *stored, base))


def _descriptor(bare: Instruction, name: str, words: int) -> Operand:
    code = bare[name] * (4 if bare.generation == 11 else 1)
    if code > EXEC:
        raise IllegalInstruction(f"the {name} of {bare.name} is not in scalar registers")
    return Operand(code, f"b{32 * words}")


def _buffer(bare: Instruction) -> Instruction:
    """The sources are any data, the index and the offset, the descriptor, and a scalar offset."""
    if _moves_no_data(bare):
        return bare
    loaded, stored = _data(bare, bare["data"])
    words = bare["idxen"] + bare["offen"]
    address = _vgprs(bare["addr"], words) if words else OFF
    sources = *stored, address, _descriptor(bare, "resource", 4), Operand(bare["soffset"], "u32")
    loaded = tuple(replace(each, shown=not stored) for each in loaded)
    return replace(bare, destinations=loaded, sources=sources)


def coordinate_count(instruction: Instruction) -> int:
    """The level of detail is the last, if there is one."""
    if "resinfo" in instruction.name:
        return 1
    return DIMENSIONS[instruction["dim"]][1] + instruction.name.endswith(("_mip", "_l"))


def _image(bare: Instruction) -> Instruction:
    """The sources are any data, each coordinate, the image, and any sampler."""
    if bare["dim"] not in DIMENSIONS or bare["r128"] or bare["tfe"]:
        raise Unjudged(
            f"the emulator does not run {bare.name} on cube maps or multisampled images, or with "
            "r128, tfe or lwe"
        )
    count = -(-coordinate_count(bare) // (1 + bare["a16"]))
    is_scattered = bare["nsa"] or bare.generation == 12
    numbers = [bare[f"addr{at}"] if is_scattered else bare["addr0"] + at for at in range(count)]
    channels = 4 if "gather" in bare.name else max(bare["dmask"].bit_count(), 1)
    data = (_vgprs(bare["data"], -(-channels // 2) if bare["d16"] else channels),)
    sources = *map(_vgprs, numbers), _descriptor(bare, "resource", 8)
    if bare.encoding == "sample":
        sources += (_descriptor(bare, "sampler", 4),)
    bare = replace(bare, size=bare.size + 4 * bare["nsa"])
    if "store" in bare.name:
        return replace(bare, sources=data + sources)
    return replace(bare, destinations=data, sources=sources)


_MEMORY_DECODERS = {
    "smem": _scalar_load,
    "ds": _lds,
    "flat": _flat,
    "global": _flat,
    "scratch": _flat,
    "buffer": _buffer,
    "image": _image,
    "sample": _image,
}


def _operand_texts(instruction: Instruction) -> list[str]:
    name, encoding = instruction.name, instruction.encoding
    operands = [each for each in instruction.destinations + instruction.sources if each.shown]
    texts = [str(each) for each in operands]
    if encoding in ("global", "scratch", "buffer"):
        has_offset = encoding == "buffer"  # its last operand is no address, and may be `null`
        for at in range(len(texts) - has_offset):
            texts[at] = texts[at].replace("null", "off")
    elif encoding in ("image", "sample"):
        end = -2 if encoding == "sample" else -1
        if len(coordinates := texts[1:end]) > 1:
            texts[1:end] = [f"[{', '.join(coordinates)}]"]
    elif name == "v_fma_mixhi_f16":  # whose name says which half it writes
        texts[0] = texts[0].removesuffix(".h")
    elif name.startswith("s_setreg"):
        texts = [hex(instruction["imm"] & 0xFFFF), *(texts or [hex(instruction["literal"])])]
    elif name.startswith("s_sendmsg_rtn"):
        texts.append(str(instruction["src0"]))
    elif encoding in ("sopp", "sopk") and not re.search("k_|_(endpgm|code_end|barrier)$", name):
        takes_none = name in ("s_wait_idle", "s_wakeup", "s_icache_inv")
        texts += [] if takes_none else [hex(instruction["imm"] & 0xFFFF)]
    return texts


def _modifier_texts(instruction: Instruction) -> Iterator[str]:
    """Hints for caches, and choices of lanes and halves, are left out."""
    if not instruction.sources:
        return
    yield from (name for name in ("idxen", "offen") if instruction[name])
    if "2addr" in instruction.name:
        yield f"offset0:{instruction['offset'] & 0xFF} offset1:{instruction['offset'] >> 8}"
    elif instruction["offset"]:
        yield f"offset:{instruction['offset']}"
    if "atomic" in instruction.name and instruction["returns"]:
        yield "glc" if instruction.generation == 11 else "th:TH_ATOMIC_RETURN"
    if "dmask" in instruction.fields:
        yield f"dmask:{instruction['dmask']:#x} dim:SQ_RSRC_IMG_{DIMENSIONS[instruction['dim']][0]}"
    yield from (name for name in ("a16", "d16", "clamp") if instruction[name])
    if instruction["omod"]:
        yield ("mul:2", "mul:4", "div:2")[instruction["omod"] - 1]
