"""What an actor is, and what runs sync and async actors in a proc."""
