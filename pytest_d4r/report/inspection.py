"""What `d4r inspect` found, for a terminal."""

from collections.abc import Iterator
from typing import Any

from pytest_d4r.support.cxx import demangle
from pytest_d4r.support.text import counted, printable

_CODE_OBJECT_KERNEL = (
    "  {name}: shader mode {shader_mode}, wave size {wave_size}, {vgprs} VGPRs, {sgprs} SGPRs, "
    "spills {vgpr_spills} VGPR and {sgpr_spills} SGPR"
)
_UNSUPPORTED = "    not on the cpu device: line {line}: `{instruction}`: {reason}"
_SURVEY_ROWS = 20
_LAUNCH_SHAPE = "grid {grid}, block {block}, {shared} of dynamic shared memory"


def inspection_text(found: dict[str, Any]) -> str:
    if "captures" in found:
        lines = [line for capture in found["captures"] for line in _capture(capture)]
    elif "code_object" in found:
        lines = list(_code_object(found["code_object"]))
    else:
        lines = list(_binary(found))
    return printable(*lines)


def _code_object(code_object: dict[str, Any]) -> Iterator[str]:
    yield f"AMDGPU code object for {code_object['target']}"
    for kernel in code_object["kernels"]:
        yield _CODE_OBJECT_KERNEL.format(**kernel)


def _binary(found: dict[str, Any]) -> Iterator[str]:
    for module in found["modules"]:
        yield "{name}: PTX {ptx_version}, {target}".format(**module)
        for kernel in module["kernels"]:
            yield f"  {demangle(kernel['name'])}"
            for problem in kernel["unsupported"]:
                yield _UNSUPPORTED.format(**problem)
    yield from (f"note: {note}" for note in found["notes"])
    kernels = sum(len(module["kernels"]) for module in found["modules"])
    yield (
        f"{counted(found['fatbins'], 'fatbin')} "
        f"({len(found['fatbins_without_ptx'])} without PTX), "
        f"{counted(len(found['modules']), 'PTX module')}, {counted(kernels, 'kernel')}"
    )


def _capture(capture: dict[str, Any]) -> Iterator[str]:
    launches = counted(len(capture["launches"]), "launch")
    yield f"{capture['path']}: {launches}, {capture['layout']} layout"
    yield from (f"  {key}: {value}" for key, value in capture["provenance"].items() if value)
    for launch in capture["launches"]:
        yield f"{launch['sequence']:6} {demangle(launch['kernel'])}, frame {launch['frame']}"
        yield from (f"{'':8}{line}" for line in _launch(launch))
    yield from (f"gap: {gap}" for gap in capture["gaps"])


def _allocation(allocation: dict[str, Any]) -> str:
    words = [f"allocation {allocation['index']}: {counted(allocation['bytes'], 'byte')}"]
    if allocation["variable"]:
        words.append(f"the variable {demangle(allocation['variable'])}")
    if allocation["pointers"]:
        words.append(f"pointers at {allocation['pointers']}")
    if allocation["stored_pointers"]:
        words.append(f"pointers stored in it: {allocation['stored_pointers']:,}")
    return ", ".join(words)


def _launch(launch: dict[str, Any]) -> Iterator[str]:
    if "grid" in launch:
        yield _LAUNCH_SHAPE.format(**launch, shared=counted(launch["shared_bytes"], "byte"))
        for allocation in launch["allocations"]:
            yield _allocation(allocation)
        for kind in ("texture", "surface"):
            for image in launch[f"{kind}s"]:
                yield f"{kind} {', '.join(map(str, image['offsets']))}: {image['shape']}"
        yield from (f"note: {note}" for note in launch["notes"])
    yield from (f"gap: {gap}" for gap in launch["gaps"])


def survey_lines(found: dict[str, Any]) -> list[str]:
    """For `d4r inspect --zluda`."""
    blocked = found["blocked"]
    lines = [
        f"cannot compile {demangle(each['kernel'])}: {', '.join(each['by'])}" for each in blocked
    ]
    if blockers := found["blockers"]:
        lines.append("what blocks the most kernels:")
        for each in blockers[:_SURVEY_ROWS]:
            lines.append(f"{each['kernels']:6}  {each['what']}  (first at {each['first_at']})")
        if len(blockers) > _SURVEY_ROWS:
            lines.append(f"and {len(blockers) - _SURVEY_ROWS} more; --json has them all")
    lines += [f"note: {note}" for note in found["notes"]]
    compiled = found["kernels"] - len(blocked)
    lines.append(
        f"{found['compiler']} compiles {compiled} of {counted(found['kernels'], 'kernel')} "
        f"for {found['target']}. None was run, so nothing is known of their results."
    )
    return lines
