"""Published results, each reproduced by one script on the public API."""
