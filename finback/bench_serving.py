"""`python -m finback.bench_serving`."""

from finback.tools import run

if __name__ == "__main__":
    run("bench_serving")
