"""What a model call used, from the usage object of any provider. The SDK's calls, OTLP and log import all end here."""
