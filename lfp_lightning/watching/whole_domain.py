"""Reading every point of a grid or a Boolean cube, since a sample of one loses its fine detail in noise."""

from lfp_lightning.measure.spectra.lattice import find_lattice
from lfp_lightning.measure.spectra.spectrum import as_rows
from lfp_lightning.measure.spectra.walsh import cube_corners
from lfp_lightning.watching.probe import Probe
from lfp_lightning.watching.run_data import RunData

_LARGEST = 512 * 512
# Points that fill less of their grid are only rounded, or else a table of whole numbers.
_LEAST_FILL = 1 / 32


def whole_domain(data: RunData, sample: Probe, *, both_splits: bool) -> Probe:
    """All the points of the split that ``sample`` came from if they form such a domain, and otherwise ``sample``.

    With ``both_splits``, training and held-out points are taken together where they make up a cube.
    """
    count = data.count(sample.source)
    if count is None or count > _LARGEST or not sample.x.numel() or sample.x.is_complex():
        return sample
    if cube_corners(x := as_rows(sample.x)) is None:
        lattice = find_lattice(x) if count > len(x) else None
        whole = lattice is not None and _LEAST_FILL * lattice.size <= count <= lattice.size
        return data.probe(sample.source, None) if whole else sample
    corners = 2 ** x.shape[1]
    if count == corners:
        return data.probe(sample.source, None)
    if both_splits and data.has("val") and data.count("val") == corners - count:
        return data.probe("train+val", None)
    return sample
