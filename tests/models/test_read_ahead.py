import torch

from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.distributed.group import Group
from glm_ray.models.loader import read_ahead
from glm_ray.models.loader.read_ahead import ReadAhead
from glm_ray.models.loader.stage_tensors import layer_of
from glm_ray.worker.worker import Worker


def test_the_ranks_together_read_a_layer_and_the_next_once(checkpoint, monkeypatch):
    model, pieces = checkpoint("block", drafts=True), []
    monkeypatch.setattr(read_ahead, "_PIECE_BYTES", 50_000)
    monkeypatch.setattr(read_ahead.ThreadPoolExecutor, "submit", lambda _, read, piece: pieces.append(piece))
    ranks = [ReadAhead(sorted(model.folder.glob("*.safetensors")), 3, Group(rank, 4)) for rank in range(4)]
    for layer, expected in ((0, [0, 1]), (0, []), (1, [2]), (2, []), (3, [3])):
        pieces.clear()
        for rank in ranks:
            rank.reach(layer)
        tensors = [tensor for name, tensor in model.tensors.items() if layer_of(name) in expected]
        read = b"".join(path.read_bytes()[offset : offset + size] for path, offset, size in sorted(pieces))
        assert len(read) == sum(tensor.nbytes for tensor in tensors) and len(set(pieces)) == len(pieces)
        assert all(tensor.view(torch.uint8).numpy().tobytes() in read for tensor in tensors)


def test_a_load_reads_ahead_and_does_not_depend_on_it(checkpoint, monkeypatch):
    folder, tried = checkpoint().folder, []

    def refuse(*arguments):
        tried.append(arguments)
        raise OSError("this file system can't")

    monkeypatch.setattr(read_ahead.os, "sendfile", refuse)
    settings = Settings(model="m", device="cpu", dtype="float32")
    Worker(settings, read_config(folder), "decode", 1, torch.device("cpu"), id).load(folder)
    assert tried
