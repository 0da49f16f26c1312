"""
Audio and spectrograms
======================

Sound has time in its *last* dimension, and ``pad_sequence`` pads the first. Each sample
here is a pair ``(clip, label)``, where the clip is ``[time]``, ``[channels, time]`` or
``[channels, frequencies, time]``. The batch is float32; integers are not rescaled.
"""

import torch
from torch.utils.data import default_collate


def collate_audio(samples, value=0.0):
    clips = [torch.as_tensor(clip) for clip, _ in samples]
    if any(clip.is_complex() for clip in clips):
        raise TypeError("Take abs() or view_as_real() of a complex spectrogram first.")
    if len({clip.shape[:-1] for clip in clips}) > 1:
        shapes = [tuple(clip.shape) for clip in clips]
        raise ValueError(f"Clips may differ in their last dimension only: {shapes}.")
    lengths = torch.tensor([clip.shape[-1] for clip in clips])
    longest = int(lengths.max())
    shape = (len(clips), *clips[0].shape[:-1], longest)
    audio = torch.full(shape, value, dtype=torch.float32)
    for row, clip in zip(audio, clips, strict=True):
        row[..., : clip.shape[-1]] = clip
    mask = torch.arange(longest) < lengths[:, None]
    labels = default_collate([label for _, label in samples])
    return {"audio": audio, "mask": mask, "lengths": lengths, "labels": labels}


# %%
# Samples in, batch out
# ---------------------
# Three rising tones of different lengths, first as waveforms and then as spectrograms
# in decibels. ``value`` is what silence looks like: 0 in a waveform, the floor in a
# spectrogram. In the pictures time runs to the right, and yellow is loud.

from matplotlib import colormaps
from torch import nn
from torch.utils.data import DataLoader

from loaderlab import plots
from loaderlab.collate import Collate, Pad

FLOOR = -60.0


def tone(steps):
    time = torch.arange(steps)
    return 0.05 * torch.sin(0.2 * time + time**2 / 2400)[None]


def decibels(wave):
    window = torch.hann_window(64)
    spectrum = torch.stft(wave, 64, 32, window=window, return_complex=True)
    return (20 * spectrum.abs().log10()).clamp(min=FLOOR)


def picture(clip):
    loudness = 1 - clip[0].flip(0) / FLOOR
    return colormaps["viridis"](loudness.numpy())[..., :3].transpose(2, 0, 1)


waves = [(tone(steps), label) for label, steps in enumerate([1000, 2400, 1600])]
(batch,) = DataLoader(waves, batch_size=3, collate_fn=collate_audio)

spectrograms = [(decibels(wave), label) for wave, label in waves]
floored = collate_audio(spectrograms, value=FLOOR)
clips = [*(clip for clip, _ in spectrograms), *floored["audio"]]
plots.images(
    [picture(clip) for clip in clips],
    labels=[f"{name} {i}" for name in ("sample", "batch, row") for i in range(3)],
    title="How are spectrograms padded with silence?",
)

assert batch["audio"].shape == (3, 1, 2400)
assert floored["audio"].shape == (3, 1, 33, 76)

# %%
# The same result as one by one
# -----------------------------
# A convolution over time, then a mean over the real steps only.

torch.manual_seed(0)
convolve = nn.Conv1d(1, 4, 9, padding=4)

energy = convolve(batch["audio"]).square() * batch["mask"][:, None]
together = energy.sum(dim=-1) / batch["lengths"][:, None]
alone = torch.stack([convolve(wave).square().mean(dim=-1) for wave, _ in waves])

assert torch.allclose(together, alone, atol=1e-6)

# %%
# The trap
# --------
# On a logarithmic scale 0 is not silence. Here it is louder than anything in the clip.

zeroed = collate_audio(spectrograms)
plots.images(
    [picture(clip) for clip in zeroed["audio"]],
    labels=[f"batch, row {i}" for i in range(3)],
    title="What if a spectrogram in decibels is padded with 0?",
)

assert zeroed["audio"][0, ..., -1].min() > spectrograms[0][0].max()

# %%
# With ``Collate``
# ----------------

audio, labels = Collate({0: Pad(dim=-1, value=FLOOR)})(spectrograms)

assert torch.equal(audio.data, floored["audio"])
assert torch.equal(audio.mask, floored["mask"])

plots.show()
