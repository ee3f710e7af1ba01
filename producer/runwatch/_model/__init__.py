"""What the SDK and the services share: events, their form on the wire and in Kafka, messages, usage and masking."""
