"""Model files: reading, inspecting, tuning and caching them."""
