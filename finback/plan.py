"""`python -m finback.plan`."""

from finback.tools import run

if __name__ == "__main__":
    run("plan")
