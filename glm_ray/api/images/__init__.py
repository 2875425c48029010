"""A request's images, from the parts of its messages to placeholder tokens and pixels.

An image stands in its message's text as a mark (`attachments.py`), which `prompt.py` replaces once the template has
run. If that meets a file that this ingress has not seen, the request is set aside, `intake.py` fetches and decodes on
its own threads, and the request is prepared again. So no thread that prepares text ever runs Pillow.
"""
