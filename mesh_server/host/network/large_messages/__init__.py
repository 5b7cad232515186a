"""Carries the segments of large messages between hosts, apart from the links that carry frames.

The sender's host, the *origin*, puts an offer in the frame, and keeps the segment. Each receiving
host fetches the bytes: over a bulk connection, from the origin or from another receiver, or else in
chunks over its link to the origin.
"""
