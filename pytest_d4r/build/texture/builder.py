"""The whole texture build. Nothing reaches the output folder until every kernel has built."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pytest_d4r.build.cache import BuildCache
from pytest_d4r.build.options import TextureOptions
from pytest_d4r.build.texture.folder import ObjectFolder
from pytest_d4r.build.texture.recipe import KernelRecipe, TextureRecipe
from pytest_d4r.build.texture.rewriting import Rewritten, rewrite
from pytest_d4r.build.texture.steps import Files, Steps, emitter_switches
from pytest_d4r.build.texture.toolchain import Toolchain
from pytest_d4r.errors import UsageError
from pytest_d4r.ptx.binaries.index import ModuleIndex, find_module
from pytest_d4r.ptx.binaries.modules import read_binary
from pytest_d4r.support.digests import digest, file_sha256
from pytest_d4r.support.files import cache_root
from pytest_d4r.support.locks import exclusive
from pytest_d4r.support.owned import mark_cache
from pytest_d4r.support.threads import usable_cores
from pytest_d4r.zluda.overrides import module_hash
from pytest_d4r.zluda.switches import PREFIX


@dataclass(frozen=True)
class TextureBuild:
    folder: Path
    kernels: dict[str, Rewritten]


class KernelRewrite(NamedTuple):
    recipe: KernelRecipe
    rewritten: Rewritten


def rewrite_all(recipe: TextureRecipe) -> dict[str, KernelRewrite]:
    if not recipe.binary:
        raise UsageError(
            'the texture recipe names no source. Add `binary = "FILE"`, or pass --d4r-dll.'
        )
    binary = read_binary(recipe.binary)
    index = ModuleIndex(str(recipe.binary), [lambda: binary])
    rewrites = {}
    for kernel, kernel_recipe in recipe.chosen(index.builds).items():
        rewritten = rewrite(find_module(kernel, [index]), kernel, kernel_recipe)
        rewrites[kernel] = KernelRewrite(kernel_recipe, rewritten)
    return rewrites


def build_textures(recipe: TextureRecipe, options: TextureOptions) -> TextureBuild:
    tools = Toolchain.find(recipe.hip_root, recipe.zluda_root, options.zluda)
    rewrites = rewrite_all(recipe)
    kernels = {kernel: each.rewritten for kernel, each in rewrites.items()}
    steps = Steps(recipe, tools, options)
    assert recipe.binary
    source_sha256 = file_sha256(recipe.binary)
    name = digest(source_sha256, recipe.gpu_arch, recipe.shader_mode, *rewrites)
    path = recipe.output_directory or mark_cache(cache_root(options.cache_dir) / "textures" / name)
    # The lock lies in the cache, so that none is left in the user's folder.
    lock = BuildCache(options.cache_dir).folder / f"{digest(str(path.resolve()))}.lock"
    with exclusive(lock):
        folder = ObjectFolder(path)
        folder.check_fits(recipe, source_sha256, rewrites)
        files = _build_all(steps, rewrites, options.jobs or usable_cores())
        facts = {
            **_recipe_facts(recipe, rewrites),
            "dlssSha256": source_sha256,
            "zludaBuild": tools.zluda_build,
            "compiler": steps.compiler_version(),
        }
        hashes = {kernel: module_hash(each.original) for kernel, each in kernels.items()}
        folder.publish(files, hashes, facts, _inputs(recipe))
    return TextureBuild(path, kernels)


def _build_all(steps: Steps, rewrites: dict[str, KernelRewrite], jobs: int) -> Files:
    """Every kernel's code object and logs, by their names in the output folder."""

    def build(kernel: str) -> Files:
        kernel_recipe, rewritten = rewrites[kernel]
        code, step_logs = steps.build(kernel, kernel_recipe, rewritten.edited)
        logs = {
            **step_logs,
            "rewrite.log": "".join(f"{line}\n" for line in rewritten.describe()).encode(),
            "edited.ptx": rewritten.edited.image,
        }
        files = {f"logs/{kernel}/{name}": data for name, data in logs.items()}
        files[f"{kernel}.hsaco"] = code
        return files

    files: dict[str, bytes] = {}
    with ThreadPoolExecutor(jobs) as pool:
        for built in pool.map(build, rewrites):
            files.update(built)
    return files


def _recipe_facts(recipe: TextureRecipe, rewrites: dict[str, KernelRewrite]) -> dict[str, Any]:
    """The keys are those of d4r's build-info.json, which describes only the last kernel built."""
    last = list(rewrites)[-1]
    switches = emitter_switches(recipe, rewrites[last].recipe)
    return {
        "architecture": recipe.gpu_arch,
        "accuracy": switches.get("D4R_PREFER_ACCURACY") == "1",
        "nativeFP8": switches.get(f"{PREFIX}WMMA_FP8_NATIVE") == "1",
        "shaderMode": recipe.shader_mode,
        "lastBuiltKernel": last,
        "lastRecipeRewrites": rewrites[last].rewritten.counts,
        "privateNvidiaDerivedCode": True,
    }


def _inputs(recipe: TextureRecipe) -> list[Path]:
    paths = [recipe.binary, recipe.helper]
    for kernel in recipe.kernels:
        paths += [kernel.ptx, kernel.ptx_helpers, kernel.helper]
    return [path for path in paths if path]
