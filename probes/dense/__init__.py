"""Fine-tune an encoder to classify, detect or segment (`finetuning`), and apply the model (`predicting`)."""
