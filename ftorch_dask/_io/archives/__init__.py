"""Reading many files as one lazy Dataset."""
