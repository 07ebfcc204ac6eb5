"""`--isolate`: a cell as a transaction, run in a worker process."""
