import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fp8_rounds_like_the_card(monkeypatch):
    """The interpreter's own conversion to FP8 loses the carry when rounding up: 1.97 becomes 1."""
    if torch.cuda.is_available():
        return
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def to_nearest(array, source, target, rounding):
        if (source, target) == (tl.float32, tl.float8e4nv):
            return torch.tensor(array).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        return convert(array, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", to_nearest)


@pytest.fixture(autouse=True)
def loop_bounds_work_in_triton_36(monkeypatch):
    """Its interpreter calls int() on an array of one element, which recent numpy refuses."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index_too)
