"""Taking events over HTTP, and handing them to Kafka or to the pipeline in this process."""
