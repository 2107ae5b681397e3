"""Records on the cluster's disk."""

from blocks.cluster import Files, Unreachable
from jobs.contract.records import R


def read_record(files: Files, path: str, record_type: type[R]) -> R | None:
    content = files.read(path)
    return None if content is None else record_type.decode(content, path)


def create_record(files: Files, path: str, record: R) -> R:
    """Store the record unless a rival was first, and return the one that counts."""
    if files.create(path, record.encode()):
        return record
    winner = read_record(files, path, type(record))
    if winner is None:
        raise Unreachable(f"{path} exists, but can't be read yet.")
    return winner
