"""Running stages over files: an image, a folder, a numbered sequence or a video.

`api` turns a call into a `spec.JobSpec`. `images` and `video` read and write the frames. `run`
commits them in `segments`, which `executors` render in this process or on a cluster, and which
`state` keeps on disk so that a later run can resume.
"""
