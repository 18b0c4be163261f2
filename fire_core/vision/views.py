"""Recognition of a camera's views (the presets of a tour) from the images alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from fire_core.vision.images import Image, resize_long_side

MAX_VIEW_COUNT = 64
# On tower cameras, consecutive frames of one view correlate above 0.5, and frames of different views below 0.2.
MIN_SIMILARITY = 0.25
# A match with the current view at this similarity skips the search of the other views.
_CERTAIN_SIMILARITY = 0.5
# After this many new views with no return to an earlier one, the camera counts as moving rather than touring.
_MOVING_VIEW_COUNT = 5
# After this many frames with no change of view, the camera counts as fixed again.
_FIXED_FRAME_COUNT = 30

_THUMBNAIL_WH = (128, 96)
_CROP = np.s_[10:-10, 6:-6]  # excludes text overlays and the lens border, which all views of a camera share
_FFT_SHAPE = (80, 128)
_MAX_SHIFT = 7  # thumbnail pixels of camera shake or preset error within one view
_NOISE_LEVEL = 0.4  # grey levels of local contrast
_MIN_TEXTURED_FRACTION = 0.3
_MIN_TEXTURED_FRACTION_AT_NIGHT = 0.04  # a few lights identify a view
_NIGHT_MEDIAN_LEVEL = 40

# "same": the previous frame's view. "return": an earlier view. "motion": a new view of a moving camera.
# "cut": a new view that is unrelated to the previous frame.
Transition = Literal["same", "return", "motion", "cut"]


class ViewMatch(NamedTuple):
    similarity: float  # peak correlation within _MAX_SHIFT
    shift_yx: NDArray[np.int64]  # location of that peak, in thumbnail pixels
    overlap: float  # peak correlation at any shift


@dataclass(frozen=True, eq=False)
class ViewSignature:
    """The spectrum of a thumbnail's fine texture. It is independent of resolution, exposure and colour."""

    spectrum: NDArray[np.complex64]
    is_textured: bool  # False in fog or darkness, where the frame identifies no view

    @classmethod
    def from_image(cls, image: Image) -> Self:
        grey = cv2.cvtColor(resize_long_side(image, 4 * _THUMBNAIL_WH[0]), cv2.COLOR_BGR2GRAY)
        thumbnail = cv2.resize(grey.astype(np.float32), _THUMBNAIL_WH, interpolation=cv2.INTER_AREA)[_CROP]
        high_pass = thumbnail - cv2.GaussianBlur(thumbnail, (0, 0), 1.5)
        texture = np.asarray(cv2.GaussianBlur(high_pass, (0, 0), 0.7), np.float32)
        texture -= 0.8 * cv2.blur(texture, (15, 1))  # attenuate the horizon, which the views of a tower share
        # Local contrast normalisation stops one strong edge, such as a plume's, from dominating the correlation.
        contrast = cv2.blur(np.abs(texture), (9, 9))
        texture /= contrast + _NOISE_LEVEL
        texture -= texture.mean()
        texture /= max(float(np.linalg.norm(texture)), 1.0)
        is_night = np.median(thumbnail) < _NIGHT_MEDIAN_LEVEL
        min_fraction = _MIN_TEXTURED_FRACTION_AT_NIGHT if is_night else _MIN_TEXTURED_FRACTION
        spectrum = np.fft.rfft2(texture, _FFT_SHAPE).astype(np.complex64)
        return cls(spectrum, bool((contrast > _NOISE_LEVEL).mean() >= min_fraction))

    def compare_with(self, other: Self) -> ViewMatch:
        """Return the peaks of the normalised cross-correlation with `other`."""
        correlation = np.fft.irfft2(self.spectrum * other.spectrum.conj())
        shifts = np.arange(-_MAX_SHIFT, _MAX_SHIFT + 1)
        nearby = correlation[np.ix_(shifts, shifts)]
        peak_yx = np.array(np.unravel_index(nearby.argmax(), nearby.shape))
        return ViewMatch(float(nearby.max()), shifts[peak_yx], float(correlation.max()))


class View:
    """One view. Its signature is that of its latest textured frame, so it follows changes of light and weather."""

    def __init__(self, signature: ViewSignature) -> None:
        self.signature = signature
        self.name: str | None = None  # key of the matching reference image
        self.frame_count = 0
        self.drift_yx = np.zeros(2, np.int64)  # shift accumulated since the reference image last matched


class ViewRecognizer:
    """Assigns each frame of one camera to one of at most MAX_VIEW_COUNT views."""

    def __init__(self, reference_images: Mapping[str, Image] | None = None) -> None:
        self._references = {name: ViewSignature.from_image(image) for name, image in (reference_images or {}).items()}
        self.views: list[View] = []  # least recently seen first
        self._new_view_count = 0  # since the last return to an earlier view
        self._same_view_frame_count = _FIXED_FRAME_COUNT

    def assign_view(self, image: Image) -> tuple[View, Transition]:
        """Return the view that `image` shows, and how the camera got there from the previous frame."""
        signature = ViewSignature.from_image(image)
        view, transition = self._find_view(signature)
        is_view_change = bool(self.views) and transition != "same"
        self._same_view_frame_count = 0 if is_view_change else self._same_view_frame_count + 1
        if transition in ("cut", "motion"):
            self._new_view_count += 1
            self._evict_view()
        else:
            self.views.remove(view)
        if transition == "return":
            self._new_view_count = 0
        self.views.append(view)
        if signature.is_textured or not view.signature.is_textured:
            view.signature = signature
        view.frame_count += 1
        self._update_name(view)
        return view, transition

    def _find_view(self, signature: ViewSignature) -> tuple[View, Transition]:
        """Return the most similar view, or a new one if none reaches MIN_SIMILARITY."""
        if not self.views:
            return View(signature), "cut"
        current = self.views[-1]
        is_fixed = self._same_view_frame_count >= _FIXED_FRAME_COUNT
        if is_fixed and not (signature.is_textured and current.signature.is_textured):
            return current, "same"  # the start or end of fog or darkness is no evidence that the camera has turned
        matches = {current: signature.compare_with(current.signature)}
        if matches[current].similarity < _CERTAIN_SIMILARITY:
            matches |= {view: signature.compare_with(view.signature) for view in self.views[:-1]}
        best = max(matches, key=lambda view: matches[view].similarity)
        if matches[best].similarity >= MIN_SIMILARITY:
            best.drift_yx += matches[best].shift_yx
            return best, "same" if best is current else "return"
        is_moving = matches[current].overlap >= MIN_SIMILARITY or self._new_view_count + 1 >= _MOVING_VIEW_COUNT
        return View(signature), "motion" if is_moving else "cut"

    def _evict_view(self) -> None:
        """At MAX_VIEW_COUNT, remove one view of the older half, preferably one captured once between two presets."""
        if len(self.views) >= MAX_VIEW_COUNT:
            self.views.remove(min(self.views[: MAX_VIEW_COUNT // 2], key=lambda view: view.frame_count > 1))

    def _update_name(self, view: View) -> None:
        """Name `view` after its reference image. The name persists, for example at night, until the camera turns."""
        matches = {name: view.signature.compare_with(reference) for name, reference in self._references.items()}
        best_name = max(matches, key=lambda name: matches[name].similarity, default=None)
        if best_name is not None and matches[best_name].similarity >= MIN_SIMILARITY:
            view.name, view.drift_yx = best_name, matches[best_name].shift_yx
        elif np.abs(view.drift_yx).max() > _MAX_SHIFT:
            view.name = None
