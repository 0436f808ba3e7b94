"""A spec before it has a model: fitted scaling, training ranges and batches."""
