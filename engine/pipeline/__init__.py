"""From sources to feature files: the plan, one slide's job, its batches, the decoders and the two runners."""
