"""`python -m finback.check_env`."""

from finback.tools import run

if __name__ == "__main__":
    run("check_env")
