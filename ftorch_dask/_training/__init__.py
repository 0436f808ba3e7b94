"""A spec before it has a model: fitted scaling, training batches and the training range."""
