"""Only for the name that SGLang gives `run_eval`."""
