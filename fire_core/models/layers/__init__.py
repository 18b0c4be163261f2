"""Shared blocks, necks, heads and the pretrained encoder, and one module for each paper's layer."""
