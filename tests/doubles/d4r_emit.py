"""A test double of d4r_emit. It translates no PTX, but its code object is real.

The kernel calls each function that the PTX declares, with the declared types. That is linked with
the helper's bitcode by llvm-link, and compiled by llc and ld.lld, so an unusable helper fails.
DOUBLE_EMIT_TARGET and DOUBLE_EMIT_MODE make it ignore what it was asked for.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

llvm, source, output, target = Path(sys.argv[1]), *sys.argv[2:]
text, target = Path(source).read_text(), os.environ.get("DOUBLE_EMIT_TARGET", target)
mode = "-" if os.environ.get("DOUBLE_EMIT_MODE", os.environ["D4R_ZLUDA_WGP"]) == "1" else "+"
print("test double:", *sorted(f"{k}={v}" for k, v in os.environ.items() if k.startswith("D4R_")))

declarations, calls = [], []
for result, name, parameters in re.findall(r"\.extern \.func (\(.*?\) )?(\w+)\((.*?)\);", text):
    types, returns = (
        [f"i{bits}" for bits in re.findall(r"\.b(\d+)", parameters)],
        "i32" if result else "void",
    )
    declarations.append(f"declare {returns} @{name}({', '.join(types)})")
    calls.append(f"call {returns} @{name}({', '.join(f'{kind} %v{kind}' for kind in types)})")
lines = ['target triple = "amdgcn-amd-amdhsa"', *declarations]
for kernel in re.findall(r"\.entry\s+(\w+)", text):
    lines += [
        f"define amdgpu_kernel void @{kernel}(i64 %vi64, i32 %vi32, i16 %vi16) #0 {{",
        *calls,
        "ret void",
        "}",
    ]
os.chdir(output)
Path("kernel.ll").write_text(
    "\n".join([*lines, f'attributes #0 = {{ "target-features"="{mode}cumode" }}\n'])
)
for tool, *words in (
    (
        "llvm-link",
        "-S",
        "--suppress-warnings",
        "kernel.ll",
        os.environ["D4R_ZLUDA_EXTRA_BC"],
        "-o",
        "opt.ll",
    ),
    ("llc", f"-mcpu={target}", "-filetype=obj", "opt.ll", "-o", "module.o"),
    ("ld.lld", "-shared", "--no-undefined", "module.o", "-o", "module.hsaco"),
):
    if subprocess.run([llvm / tool, *words], check=False).returncode:
        sys.exit(1)
