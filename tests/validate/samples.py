"""Outputs in the tools' formats, written for these tests."""

NCCL = """\
# nThread 1 nGpus 1 minBytes 1024 maxBytes 4096 step: 2(factor) warmup iters: 5 iters: 20 validation: 1
#
# Using devices
#  Rank  0 Group  0 Pid     11 on     10-0-0-1 device  0 [0x00] NVIDIA A100
#  Rank  1 Group  0 Pid     12 on        gpu-2 device  0 [0x00] NVIDIA A100
#
#    size   count   type  redop  root    time  algbw  busbw #wrong    time  algbw  busbw #wrong
#     (B)  (elements)                    (us) (GB/s) (GB/s)           (us) (GB/s) (GB/s)
     1024     256  float    sum    -1    20.1  11.00  11.10      0    20.2  11.20  11.30      0
     2048     512  float    sum    -1    21.1  22.00  22.10      0    21.2  22.20  22.30      0
     4096    1024  float    sum    -1    22.1  44.00  44.10      0    22.2  44.20  44.30      0
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 25.8
"""


def table(*rows):
    """A dcgmi table. A row is a section's name, or a label and a result."""
    rule = f"+{'-' * 27}+{'-' * 48}+"
    lines = ["Successfully ran diagnostic for group.", rule]
    for row in [("Diagnostic", "Result"), *rows]:
        section = isinstance(row, str)
        lines.append(f"+-----  {row}  -----+{'-' * 48}+" if section else f"| {row[0]:<25} | {row[1]:<46} |")
    return "\n".join([*lines, rule, ""])


def dcgm(*hardware, deployment=(("Denylist", "Pass"),), gpus=4):
    metadata = ("Metadata", ("DCGM Version", "3.3.9"), ("GPU Device IDs Detected", ",".join(["2330"] * gpus)))
    return table(*metadata, "Deployment", *deployment, "Hardware", *hardware)


DCGM = dcgm(("GPU Memory", "Pass - All"), ("Diagnostic", "Pass - All"))
