"""One log format for the frontend and the ranks."""

import logging


def set_up_logging(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("finback").setLevel(level.upper())
