"""Fine-tune an encoder to classify, detect or segment patches, images and slides. Start at `finetuning`."""
