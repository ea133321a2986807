"""`python -m finback.test.run_eval`."""

from finback.tools import run

if __name__ == "__main__":
    run("run_eval")
