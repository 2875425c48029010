"""Weight formats: how a matrix is stored, and cut between ranks.

    interface.py     `WeightFormat`, through which the loader uses any format
    unquantised.py   bf16, fp16 or fp32
    fp8.py           FP8 with a scale per output channel, or per 128x128 block
    packed.py        what the next two share
    fp4.py           NVFP4 and MXFP4
    integer.py       INT4 and INT8, from compressed-tensors, AWQ and GPTQ
    formats.py       the table of formats, and the check of each matrix against the declared one
    stacks.py        concatenating loaded matrices of any format, and stacking them as experts

To add a format:

1. Give it a `Layout` in `config/model_quantization.py`, and recognise its `quantization_config` there. That file needs
   no torch, so that a checkpoint that can't be served is refused before its download.
2. Subclass `WeightFormat` or `PackedFormat`, and list it in `formats.py`. It loads a batch of matrices at once.
3. Load it as one of the kinds of `Weight` (`kernels/interface.py`) that the GEMMs already take, if it can be.

The layers stay as they are. Dummy weights and the memory plan come from the format's `quantise` and `empty`.
"""
