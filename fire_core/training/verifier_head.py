"""Fit the verifier's head: a logistic regression on the frozen encoder's features."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

from fire_core.fingerprint import compute_digest, fingerprint_code
from fire_core.inference.crop_encoder import CropEncoder
from fire_core.inference.predictions import PredictionStore
from fire_core.training.verifier_examples import ImageExamples


def load_features(
    encoder: CropEncoder, examples: Sequence[ImageExamples], store: PredictionStore
) -> NDArray[np.float32]:
    """Return the features of every window of `examples`, which are stored by the content of their inputs."""
    code = fingerprint_code(f"{__name__}:load_features")
    table = f"features-{compute_digest(encoder.file.with_suffix('.bin').read_bytes(), code)}"
    keys = [compute_digest(entry.sample.digest, str(entry.long_side), entry.windows.tobytes()) for entry in examples]
    by_key = dict(zip(keys, examples, strict=True))
    rows = store.load_rows(
        table,
        [replace(by_key[key].sample, digest=key) for key in keys],
        lambda sample: encoder.encode_windows(by_key[sample.digest].read_pixels(), by_key[sample.digest].windows),
        "Encoding the verifier's examples",
    )
    return np.concatenate(rows).reshape(-1, encoder.feature_count)


def fit_head(
    features: NDArray[np.float32], examples: Sequence[ImageExamples], weight_decay: float
) -> NDArray[np.float32]:
    """Return a coefficient for each feature, and then the bias. Positives and negatives have equal total weight."""
    targets = np.concatenate([entry.labels for entry in examples])
    weights = np.concatenate([np.full(len(entry.labels), entry.weight) for entry in examples])
    mean, deviation = features.mean(0), features.std(0) + 1e-6
    standardized = (features - mean) / deviation
    weights = weights / np.where(targets, weights[targets].sum(), weights[~targets].sum()) / 2

    def compute_loss_and_gradient(parameters: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        coefficients = parameters[:-1].astype(np.float32)
        logits = standardized @ coefficients + parameters[-1]
        errors = weights * (expit(logits) - targets)
        loss = weights @ (np.logaddexp(0, logits) - targets * logits) + weight_decay / 2 * coefficients @ coefficients
        return loss, np.append(errors.astype(np.float32) @ standardized + weight_decay * coefficients, errors.sum())

    parameters = minimize(compute_loss_and_gradient, np.zeros(len(mean) + 1), jac=True, method="L-BFGS-B").x
    coefficients = parameters[:-1] / deviation
    return np.append(coefficients, parameters[-1] - mean @ coefficients).astype(np.float32)
