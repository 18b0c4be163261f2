"""The names of a bundle's files. Every command imports this module, so it has no slow import."""

from pathlib import Path

ONNX_FILE, WEIGHTS_FILE, INFO_FILE = "model.onnx", "model.safetensors", "bundle.json"
INT8_FILES = ("model.int8.xml", "model.int8.bin")  # in OpenVINO's format; present only if the precision is int7 or int8
SIGNATURES_FILE = "training_signatures.npy"  # optional; it identifies copies of the training images
CHANGE_WEIGHTS_FILE, CHANGE_ONNX_FILE, CHANGE_INFO_FILE = "change.safetensors", "change.onnx", "change.json"
ENCODER_FILES, HEAD_FILE = ("encoder.xml", "encoder.bin"), "head.npy"  # the verifier's
MODELS_DIRECTORY = Path("models")  # of a workspace: a bundle per version, and the link `champion`
