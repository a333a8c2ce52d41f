"""A U-Net and a diffusion transformer, each predicting the noise in a 4 × 32 × 32 latent at a time step."""

import torch
import torch.nn.functional as F
from torch import nn

CHANNELS, SIZE, TIME = 4, 32, 64


def time_features(steps, dtype):
    angles = steps[:, None] * torch.logspace(0, -4, TIME // 2, device=steps.device)
    return torch.cat([angles.sin(), angles.cos()], 1).to(dtype)


class Residual(nn.Module):
    def __init__(self, width_in, width):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(8, width_in), nn.SiLU(), nn.Conv2d(width_in, width, 3, padding=1))
        self.second = nn.Sequential(nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))
        self.time, self.shortcut = nn.Linear(TIME, width), nn.Conv2d(width_in, width, 1)

    def forward(self, image, time):
        return self.shortcut(image) + self.second(self.first(image) + self.time(time)[:, :, None, None])


class UNet(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.stem, self.head = nn.Conv2d(CHANNELS, width, 3, padding=1), nn.Conv2d(width, CHANNELS, 3, padding=1)
        self.down = nn.ModuleList([Residual(width, width), Residual(width, 2 * width)])
        self.middle = Residual(2 * width, 2 * width)
        self.up = nn.ModuleList([Residual(4 * width, width), Residual(2 * width, width)])

    def forward(self, latents, steps, noise):
        image, time, skips = self.stem(latents), time_features(steps, latents.dtype), []
        for block in self.down:
            skips.append(block(image, time))
            image = F.avg_pool2d(skips[-1], 2)
        image = self.middle(image, time)
        for block in self.up:
            image = block(torch.cat([F.interpolate(image, scale_factor=2), skips.pop()], 1), time)
        return F.mse_loss(self.head(image), noise)


class ModulatedBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.modulation = heads, nn.Linear(TIME, 6 * width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def attend(self, tokens):
        parts = (
            each(tokens).unflatten(2, (self.heads, -1)).transpose(1, 2) for each in (self.query, self.key, self.value)
        )
        return self.out(F.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2))

    def forward(self, tokens, time):
        settings = self.modulation(time)[:, None].chunk(6, 2)
        for branch, (shift, scale, gate) in ((self.attend, settings[:3]), (self.mlp, settings[3:])):
            tokens = tokens + gate * branch(F.layer_norm(tokens, tokens.shape[2:]) * (1 + scale) + shift)
        return tokens


class DiffusionTransformer(nn.Module):
    def __init__(self, width=64, depth=4, heads=4, patch=4):
        super().__init__()
        self.patch, self.patches = patch, nn.Conv2d(CHANNELS, width, patch, patch)
        self.positions = nn.Parameter(torch.zeros((SIZE // patch) ** 2, width))
        self.blocks = nn.ModuleList(ModulatedBlock(width, heads) for _ in range(depth))
        self.head = nn.Linear(width, CHANNELS * patch**2)

    def forward(self, latents, steps, noise):
        tokens, time = self.patches(latents).flatten(2).mT + self.positions, time_features(steps, latents.dtype)
        for block in self.blocks:
            tokens = block(tokens, time)
        return F.mse_loss(self.head(tokens), F.pixel_unshuffle(noise, self.patch).flatten(2).mT)


def inputs():
    return torch.randn(2, CHANNELS, SIZE, SIZE), torch.tensor([10, 500]), torch.randn(2, CHANNELS, SIZE, SIZE)


def unet():
    return UNet(), inputs()


def dit():
    return DiffusionTransformer(), inputs()
