"""The Faust app, and the records of the events topic."""
