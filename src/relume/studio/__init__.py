"""`relume studio`: a local web page for judging and exporting the edit."""
