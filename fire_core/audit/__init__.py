"""Find labels that are probably wrong, with models that did not train on the image or on its scene."""
