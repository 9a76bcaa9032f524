"""Long jobs as segments that are committed one by one, here or on a cluster.

`job` says what a kind of job must offer, and `run` is the way in.
"""
