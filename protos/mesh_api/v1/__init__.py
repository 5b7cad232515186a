"""Version 1 of the contract. `make protos` generates the stubs from the `.proto` files here."""
