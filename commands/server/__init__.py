"""`bertline serve`: an HTTP server with TF Serving's REST API."""
