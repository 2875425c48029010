"""A replica of several stages. No torch.

    rank 0 ─step─▶ first stage ─activations─▶ ... ─activations─▶ last stage, which has rank 0 and samples

Rank 0 gives a step to the earlier stages as soon as it is planned, and to its own once the activations are there.
"""
