"""Pixels and boxes, in NumPy and OpenCV alone. Colour images are BGR."""
