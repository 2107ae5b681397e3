import tracemalloc

from hypothesis import given, settings
from hypothesis import strategies as st

from blocks.job_logs import LogReader
from blocks.local_files import LocalFiles


class GrowingFile:
    content = b""

    def read(self, path, offset, limit):
        return self.content[offset : offset + limit]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text("aé漢 {", max_size=5), min_size=1), st.integers(1, 7))
def test_lines_arrive_whole_however_the_writes_are_cut(lines, piece):
    whole, file, read = "".join(f"{line}\n" for line in lines).encode(), GrowingFile(), []
    reader = LogReader(file, "log")
    for end in range(0, len(whole) + piece, piece):
        file.content = whole[:end]
        read += reader.new_lines()
    assert read == lines


def test_a_line_without_end_takes_flat_memory(tmp_path):
    (tmp_path / "log").write_bytes(b"x" * 20_000_000 + b"\nlast")
    tracemalloc.start()
    *_, last = LogReader(LocalFiles(), str(tmp_path / "log")).new_lines(ended=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert last == "last"
    assert peak < 8_000_000
