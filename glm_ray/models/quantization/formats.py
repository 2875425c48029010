"""The table of weight formats, and which of them a matrix is stored in."""

from glm_ray.config.model_quantization import Quantisation
from glm_ray.errors import DeploymentError
from glm_ray.models.quantization.fp8 import BlockFp8, PerChannelFp8
from glm_ray.models.quantization.interface import StoredMatrix, WeightFormat
from glm_ray.models.quantization.unquantised import Unquantised

UNQUANTISED = Unquantised()
FORMATS: dict[Quantisation | None, WeightFormat] = {None: UNQUANTISED, "channel": PerChannelFp8(), "block": BlockFp8()}


def checked_format(matrix: StoredMatrix, declared: WeightFormat) -> WeightFormat:
    """The format that config.json declares, if the matrix passes its check.

    Every quantised checkpoint leaves some matrices unquantised, and the config's list of those can't be relied on.
    Edited folders may even hold another format than they declare. So a matrix is refused only if it passes no
    format's check, and then with what the declared one found.
    """
    problem = declared.mismatch(matrix)
    if problem is None:
        return declared
    for other in FORMATS.values():
        if other is not declared and other.mismatch(matrix) is None:
            return other
    if matrix.tensors.find(matrix.name):
        problem += f" By config.json, the weights are {declared.description}."
    raise DeploymentError(problem)
