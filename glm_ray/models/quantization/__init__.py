"""Weight formats: how a matrix is stored, cut between ranks, and multiplied.

    interface.py     `WeightFormat`, through which the loader and the layers use any format
    unquantised.py   bf16, fp16 or fp32
    fp8.py           FP8 with a scale per output channel, or per 128x128 block
    formats.py       the table of formats, and the check of each matrix against the declared one

To add a format, such as a 4-bit one:

1. Name it in `config/model_quantization.py`, and recognise its `quantization_config` there. That file needs no torch,
   so that a checkpoint that can't be served is refused before its download.
2. Subclass `WeightFormat` in a new file here, and list it in `formats.py`.
3. If it needs kernels of its own, add them to `kernels/`, and call them from its `linear`, `swiglu` and
   `routed_experts`. They get a `Weight` (`kernels/interface.py`), which has no packed values or zero points yet.
4. Tell the loader what is new in its files: dtypes in `loader/sources.py`, and the names of stacked experts' tensors in
   `loader/layouts.py`. `ModelConfig.is_quantised_in_releases` says which matrices the plan expects in the format.

The layers stay as they are. Dummy weights and the memory plan come from the format's `quantise` and `empty`.
"""
