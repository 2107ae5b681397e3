"""How a job is cut into segments, each of which lies within one NVLink domain."""


def segment_size(nodes: int, domain: int) -> int:
    """The largest equal parts that fit a domain. Slurm takes no unequal ones."""
    return max(size for size in range(1, min(nodes, domain) + 1) if nodes % size == 0)


def has_even_spares(nodes: int, spares: int, domain: int) -> bool:
    """Whether each segment has as many spares as the next."""
    return spares % ((nodes + spares) // segment_size(nodes + spares, domain)) == 0
