"""Fourier transforms. The last axis of a signal has its real parts, and any imaginary ones."""

import numpy as np

from ingest.codegen.numpy_module.kernels.common import Array, along, ints, widened


def dft(
    x: Array, dft_length: Array = None, axis: Array = -2, inverse: bool = False, onesided: bool = False
) -> Array:
    length, axis = next(iter(ints(dft_length)), None), ints(axis)[0] % x.ndim
    wide = np.ascontiguousarray(widened(x))
    signal = (wide.view(np.result_type(wide, np.complex64)) if x.shape[-1] == 2 else wide)[..., 0]
    if inverse and onesided:
        return np.fft.irfft(signal, length, axis)[..., None].astype(x.dtype)
    y = (np.fft.ifft if inverse else np.fft.fft)(signal, length, axis)
    if onesided:
        y = y[along(axis, slice(y.shape[axis] // 2 + 1))]
    return np.stack([y.real, y.imag], -1).astype(x.dtype)


def stft(
    signal: Array,
    window: Array = None,
    *,
    frame_step: Array,
    frame_length: Array = None,
    onesided: bool = True,
) -> Array:
    x = signal[..., None] if signal.ndim == 2 else signal
    (step,), (length,) = (
        ints(frame_step),
        ints(frame_length) or [x.shape[1] if window is None else len(window)],
    )
    frames = x[:, np.arange(0, x.shape[1] - length + 1, step)[:, None] + np.arange(length)]
    return dft(frames if window is None else frames * window[:, None], onesided=onesided)
