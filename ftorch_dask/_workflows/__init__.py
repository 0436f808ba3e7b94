"""What is built on a call: rollouts, gradients and training."""
