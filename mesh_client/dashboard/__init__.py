"""`mesh dashboard`: a web page about live and past jobs, served on loopback or saved as one file.

The page is in `static/`, and the chart library that it uses is in `vendor/`, as its makers ship it.
"""
