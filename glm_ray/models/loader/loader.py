from glm_ray.models.loader.reader import Checksum
from glm_ray.models.loader.reader import TensorReader as Loader

__all__ = ["Checksum", "Loader"]
