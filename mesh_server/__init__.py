"""The servers of actormesh: the coordinator, the host agent and the agent in each proc."""
