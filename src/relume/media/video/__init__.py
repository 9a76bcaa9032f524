"""Video files, through PyAV. `reader` and `writer` are the two ends; `planes` lies between."""
