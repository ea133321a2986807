"""`run_eval`: scoring a served model on a data set."""
