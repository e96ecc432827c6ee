"""Fuzzes one target with atheris, which is no test dependency and needs Linux or macOS.

    pip install atheris
    python -m tests.fuzz framing -max_total_time=120    # or another name in targets.py; the options are libFuzzer's
    python -m tests.fuzz gate crash-1234                # repeats a failure from the file that it left

Add each finding to test_findings.py, as the smallest input that shows it.
"""

import sys

import atheris

with atheris.instrument_imports(include=["sseproxy"]):
    from tests.fuzz.targets import TARGETS

if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    sys.exit(__doc__)
target = TARGETS[sys.argv.pop(1)]
atheris.Setup([sys.argv[0], "-max_len=600", "-len_control=0", "-timeout=20", *sys.argv[1:]], target)
atheris.Fuzz()
