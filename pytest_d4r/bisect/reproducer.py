"""A recipe that runs one instruction on the operands of a suspect, and expects the good result."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli_w

from pytest_d4r.bisect.suspects import WARP_LANES, Clue, Suspect, is_across_a_warp
from pytest_d4r.model import Launch, Texture
from pytest_d4r.model.launch import ADDRESS_MODES, FILTERS, NORMALIZED_COORDINATES, READ_AS_INTEGER
from pytest_d4r.model.texels import CUBE_FACES
from pytest_d4r.ptx.instrument import stores
from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.ptx.probes import Probe, Register
from pytest_d4r.ptx.rewrite import guard_of
from pytest_d4r.ptx.syntax import Name, register_type, spell, split_operands
from pytest_d4r.support.outputs import OwnedFolder

_MARK = "Written by `d4r bisect instruction`."
_REFERENCE = """# {mark}
def good():
    return {{"results": {words}}}  # the last word shows that the kernel ran
"""


def can_reproduce(suspect: Suspect) -> bool:
    probe = suspect.probe
    _, bad_site = probe.sites
    if suspect.clue is not Clue.RESULT or not bad_site.is_present:
        return False
    if is_across_a_warp(probe) and len(suspect.operands) != WARP_LANES:
        return False
    written, read = split_operands(probe.instruction)
    names = [operand for operand in (*written, *read) if isinstance(operand, Name)]
    # A special register or a variable would have another value in a kernel of one instruction.
    return all(name.text == "_" or _is_traced(probe, name) for name in names)


def _is_traced(probe: Probe, name: Name) -> bool:
    traced = {register.name for register in probe.operands + probe.results}
    is_register = bool(register_type(probe.instruction, name))
    return is_register and name.text.partition(".")[0] in traced


def write_reproducer(suspect: Suspect, launch: Launch, parsed: ParsedModule, folder: Path) -> Path:
    """`parsed` is the bad side's module. Returns the recipe's path."""
    recipe = _recipe(suspect)
    files = {}
    texture = _texture_of(suspect, launch)
    if texture:
        texels = _texels(texture, launch)
        _add_texture(recipe, texture, len(texels))
        files["instruction.texels"] = texels
    ptx = _module(suspect.probe, parsed, len(suspect.operands), has_texture=bool(texture))
    expected = [*suspect.good_results.reshape(-1).tolist(), 1]
    files["instruction.ptx"] = ptx.encode()
    files["instruction.py"] = _REFERENCE.format(mark=_MARK, words=expected).encode()
    files["instruction.toml"] = f"# {_MARK}\n{tomli_w.dumps(recipe)}".encode()
    OwnedFolder(folder).write(files)
    return folder / "instruction.toml"


def _recipe(suspect: Suspect) -> dict[str, Any]:
    # A predicate is loaded as two words, so the operands end in a spare one.
    operands = [*suspect.operands.reshape(-1).tolist(), 0]
    return {
        "version": 1,
        "source": "instruction.ptx",
        "buffers": {
            "operands": {"type": "u32", "shape": len(operands), "fill": operands},
            "results": {"type": "u32", "shape": suspect.good_results.size + 1},
        },
        "launch": [
            {
                "kernel": "instruction",
                "grid": 1,
                "block": len(suspect.operands),
                "args": ["operands", "results"],
                "reference": "instruction.py:good",
            }
        ],
    }


def _texture_of(suspect: Suspect, launch: Launch) -> Texture | None:
    """Images are numbered with the textures first, and the surfaces after them."""
    if suspect.image is None or suspect.image >= len(launch.textures):
        return None
    return launch.textures[suspect.image]


def _add_texture(recipe: dict[str, Any], texture: Texture, size: int) -> None:
    fill = {"file": "instruction.texels"}
    image = _image_shape(texture)
    if texture.window:
        recipe["buffers"]["texels"] = {"type": "u8", "shape": size, "fill": fill}
        image |= {"over": "texels", "pitch": texture.window.pitch}
    else:
        image["fill"] = fill
    recipe["images"] = {"image": {key: value for key, value in image.items() if value}}
    recipe["launch"][0]["args"].append(_argument(texture))


def _texels(texture: Texture, launch: Launch) -> bytes:
    window = texture.window
    if not window:
        return texture.data.array.tobytes()
    memory = next(each for each in launch.allocations if each.index == window.allocation)
    size = window.pitch * (texture.shape.height - 1) + texture.shape.row_bytes
    return memory.before.array[window.delta :][:size].tobytes()


def _image_shape(texture: Texture) -> dict[str, Any]:
    shape = texture.shape
    width, height, depth = shape.extent
    keys = {
        "width": width,
        "height": height,
        "channels": shape.channels,
        "format": shape.format.element.name,
        "cube": shape.is_cube,
    }
    if shape.is_layered:
        keys["layers"] = depth // CUBE_FACES if shape.is_cube else depth
    elif not shape.is_cube:
        keys["depth"] = depth
    return keys


def _argument(texture: Texture) -> dict[str, Any]:
    sampler = texture.sampler
    return {
        "texture": "image",
        "address": [list(ADDRESS_MODES)[mode] for mode in sampler.address_modes],
        "border": list(sampler.border),
        "filter": list(FILTERS)[sampler.filter],
        "normalized": bool(sampler.flags & NORMALIZED_COORDINATES),
        "read_as_integer": bool(sampler.flags & READ_AS_INTEGER),
    }


def _module(probe: Probe, parsed: ParsedModule, lanes: int, *, has_texture: bool) -> str:
    parameters = ".param .u64 d4r_operands, .param .u64 d4r_results"
    if has_texture:
        parameters += ", .param .u64 d4r_image"
    body = _body(probe, lanes, has_texture=has_texture)
    lines = [
        f"// {_MARK}",
        f".version {parsed.version}",
        f".target {parsed.target}",
        ".address_size 64",
        "",
        f".visible .entry instruction({parameters})",
        "{",
        *(f"  {line}".rstrip() for line in body),
        "}",
    ]
    return "\n".join(lines) + "\n"


def _body(probe: Probe, lanes: int, *, has_texture: bool) -> Iterator[str]:
    """Each lane loads its row of operands, runs the instruction, and stores its row of results."""
    instruction = probe.instruction
    result_bytes = 4 * sum(register.words for register in probe.results)
    yield ".reg .b64 d4r_in, d4r_out, d4r_at;"
    yield ".reg .b32 d4r_t, d4r_u;"
    for name, kind in dict.fromkeys(probe.operands + probe.results):
        yield f".reg .{kind} {name};"
    yield "ld.param.u64 d4r_in, [d4r_operands];"
    yield "ld.param.u64 d4r_out, [d4r_results];"
    yield "mov.u32 d4r_t, %tid.x;"
    yield f"mad.wide.u32 d4r_in, d4r_t, {4 * probe.operand_words}, d4r_in;"
    yield f"mad.wide.u32 d4r_at, d4r_t, {result_bytes}, d4r_out;"
    yield from _loads(probe.operands)
    if has_texture:  # the traced handle means nothing in another run
        yield f"ld.param.u64 {probe.operands[0].name}, [d4r_image];"
    # A probe counts the guard among its operands only where the instruction was edited.
    guard = guard_of(instruction) if probe.is_edited else ""
    yield ""
    yield f"{guard}{instruction.opcode} {', '.join(map(spell, instruction.operands))};"
    yield ""
    yield from stores(probe.results, "d4r_at", 0)
    yield f"st.global.u32 [d4r_out+{result_bytes * lanes}], 1;"
    yield "ret;"


def _loads(registers: tuple[Register, ...]) -> Iterator[str]:
    at = 0
    for register in registers:
        name, kind = register
        two_words = f"ld.global.u32 d4r_t, [d4r_in+{at}]; ld.global.u32 d4r_u, [d4r_in+{at + 4}];"
        if kind == "b64":  # a row is aligned only to a word
            yield two_words
            yield f"mov.b64 {name}, {{d4r_t, d4r_u}};"
        elif kind == "pred":
            yield two_words
            yield f"setp.ne.u32 {name}, d4r_t, 0;"
        else:
            yield f"ld.global.{kind} {name}, [d4r_in+{at}];"
        at += 4 * register.words
