"""`bench_serving`: a load test over HTTP."""
