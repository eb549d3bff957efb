"""MATLAB's `.mat` files, versions 5 to 7.3."""
