"""The same work on actormesh, Monarch and Ray, interleaved in one run.

To add a case, write its measurement in `measurements` and give it a row in `cases`. What a
worker does goes in `worker`, and what the systems spell differently goes in `adapters`. Its floor
is the same measurement on bare forks, or a function of `floors`.
"""
