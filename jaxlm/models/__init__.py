"""The models, as Flax NNX modules.

A new module holds only the shapes of its weights, like a PyTorch module on the meta device. The functions in `weights`
fill it with arrays. Start reading at `decoder`.
"""
