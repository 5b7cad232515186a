"""How bytes move: links, the codec and shared memory."""
