"""`python -m finback.bench_one_batch`."""

from finback.tools import run

if __name__ == "__main__":
    run("bench_one_batch")
