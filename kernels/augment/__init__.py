"""The augmentations that make training views, in plain torch, Triton and DALI."""
