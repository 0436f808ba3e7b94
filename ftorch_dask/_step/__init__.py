"""One batch through the model: what a job asks for, its forward pass and its gradients."""
