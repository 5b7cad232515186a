"""A directory for `sys.path`, through which a child interpreter finds this `monarch`."""
