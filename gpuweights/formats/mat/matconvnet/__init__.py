"""The networks that MatConvNet stores in `.mat` files: SimpleNN and DagNN."""
