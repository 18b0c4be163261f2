"""The user's settings, sources and cameras, and the workspace's copies of them."""
