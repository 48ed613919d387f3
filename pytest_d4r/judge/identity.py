"""What makes two launches the same launch, wherever their files are."""

from pytest_d4r.judge.outputs import array_digest
from pytest_d4r.model import Launch
from pytest_d4r.model.needs import needs
from pytest_d4r.support.digests import digest


def launch_digest(launch: Launch, *, with_expected: bool = True) -> str:
    """Of the inputs and expected outputs. Not of the module, addresses, handles or paths."""
    images = launch.textures + launch.surfaces
    handles = {offset: 0 for image in images for offset in image.offsets}
    facts = (
        (launch.kernel, launch.grid, launch.block, launch.shared_bytes),
        sorted((p.offset, p.allocation, p.delta) for p in launch.pointers),
        [(i.offsets, i.shape.width, i.shape.channels, i.shape.format.code) for i in images],
        [(t.sampler.address, t.sampler.filter, t.sampler.flags) for t in launch.textures],
    )
    written = launch.allocations + launch.surfaces
    blobs = [texture.data for texture in launch.textures] + [each.before for each in written]
    blobs += [each.expected for each in written] if with_expected else []
    return digest(
        repr(facts) + _wider_facts(launch),
        launch.bound_args({each.index: 0 for each in launch.allocations}, handles),
        *(array_digest(blob.array) if blob else "" for blob in blobs),
    )


def _wider_facts(launch: Launch) -> str:
    """Empty for a launch that d4r's layouts can hold, whose digest is stored in users' files."""
    if not needs(launch):
        return ""
    images = launch.textures + launch.surfaces
    facts = (
        [
            (
                each.symbol,
                [(p.offset, p.allocation, p.delta) for p in each.pointers],
                [(handle.offset, handle.image) for handle in each.handles],
            )
            for each in launch.allocations
        ],
        [(each.shape.geometry, each.shape.slices, each.reference) for each in images],
        [
            (
                each.sampler.address_modes,
                [float(value) for value in each.sampler.border],
                each.window and (each.window.allocation, each.window.delta, each.window.pitch),
                each.shape.height,
            )
            for each in launch.textures
        ],
    )
    return repr(facts)
