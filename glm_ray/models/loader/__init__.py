"""Finds, downloads and loads a checkpoint's tensors.

locating.py    from `model` and `revision` to a folder on this host, with download.py, retries.py and demo.py
sources.py     that folder's tensors, or random ones, as stored.py describes them and layouts.py names them
files.py       one file's header and bytes
reader.py      copies a rank's share of tensors to its device through staging.py; read_ahead.py fills the page cache
weights.py     what layers call: it checks each matrix's format, and lets the format load it, experts in batches
"""
