"""Validation's losses by a token's position, which show whether the model gains from a long context."""

import torch

_BANDS = 6


def band_starts(context: int) -> list[int]:
    """Each band of positions is as long as all before it, and the last is the context's second half."""
    return sorted({0, *(context >> halvings for halvings in range(1, _BANDS))})


def sum_by_position(
    losses: torch.Tensor, counted: torch.Tensor, positions: torch.Tensor, context: int
) -> torch.Tensor:
    """Two rows, with the summed loss and the number of `counted` tokens in each band."""
    starts = torch.tensor(band_starts(context)).to(losses.device, non_blocking=True)
    bands = (positions[..., None] >= starts).sum(-1, keepdim=True) - 1
    members = (bands == torch.arange(len(starts), device=losses.device)) & counted[..., None]
    return torch.stack([(members * losses[..., None].float()).sum((0, 1)), members.sum((0, 1)).float()])


def mean_by_position(sums: torch.Tensor, context: int) -> dict[str, float]:
    """By each band's first and last position. One that no token reaches is left out."""
    starts = band_starts(context)
    bands = zip(starts, [*starts[1:], context], *sums.tolist(), strict=True)
    return {f"{start}-{stop - 1}": loss / tokens for start, stop, loss, tokens in bands if tokens}
