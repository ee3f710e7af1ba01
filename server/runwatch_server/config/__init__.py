"""The configuration file, and the settings in the environment."""
